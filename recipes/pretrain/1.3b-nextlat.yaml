# NextLat as its paper trains it on FineWeb-Edu.
extends: 1.3b-ntp
objectives:
  nextlat: {horizon: 2, hidden: 6528, backbone_weight: 1, backbone_warmup: 0}

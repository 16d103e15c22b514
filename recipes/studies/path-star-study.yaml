# Run it with `foresight study`.
extends: path-star
objectives:
  mtp: {horizon: 3, backbone_weight: 1, backbone_warmup: 0}
  jtp: {horizon: 3, backbone_weight: 1, backbone_warmup: 0}
sweep:
  objectives: [ntp, mtp, jtp, nextlat]
  seeds: [1, 2, 3]

# Run it with `foresight study`.
extends: countdown
objectives:
  mtp: {horizon: 8, backbone_weight: 1, backbone_warmup: 0}
  jtp: {horizon: 8, backbone_weight: 1, backbone_warmup: 0}
sweep:
  objectives: [ntp, mtp, jtp, nextlat]
  seeds: [1, 2, 3]

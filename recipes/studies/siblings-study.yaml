# Run it with `foresight study`.
extends: siblings
objectives:
  mtp: &paper {backbone_weight: 1, backbone_warmup: 0}
  fsp_bow: *paper
sweep:
  objectives: [ntp, mtp, fsp_bow, fsp_revlm]
  seeds: [1, 2, 3]

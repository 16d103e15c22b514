# Run it with `foresight study`.
extends: siblings
sweep:
  objectives:
    ntp:
    mtp: {objectives: {fsp_revlm: off, mtp: &paper {backbone_weight: 1, backbone_warmup: 0}}}
    fsp_bow: {objectives: {fsp_revlm: off, fsp_bow: *paper}}
    fsp_revlm:
  seeds: [1, 2, 3]

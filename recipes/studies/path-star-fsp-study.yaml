# The small recipe needed a higher weight on the bag, so this tries both. Run it with `foresight study`.
extends: path-star-fsp
sweep:
  objectives:
    ntp:
    mtp: {objectives: {fsp_bow: off, mtp: {backbone_weight: 1, backbone_warmup: 0}}}
    fsp_bow:
    fsp_bow-16: {objectives: {fsp_bow: {weight: 16}}}
  seeds: [1, 2, 3]

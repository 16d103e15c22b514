# The FSP paper's data-constrained comparison. Run it with `foresight study --submit`.
extends: 8b-repeated
sweep:
  objectives:
    ntp:
    mtp: {objectives: {mtp: &paper {backbone_weight: 1, backbone_warmup: 0}}}
    ds_mtp: {objectives: {ds_mtp: *paper}}
    fsp_bow: {objectives: {fsp_bow: *paper}}
    fsp_revlm: {objectives: {fsp_revlm: *paper}}

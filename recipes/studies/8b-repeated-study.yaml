# The FSP paper's data-constrained comparison. Run it with `foresight study --submit`.
extends: 8b-repeated
objectives:
  mtp: &paper {backbone_weight: 1, backbone_warmup: 0}
  ds_mtp: *paper
  fsp_bow: *paper
  fsp_revlm: *paper
sweep:
  objectives: [ntp, mtp, ds_mtp, fsp_bow, fsp_revlm]

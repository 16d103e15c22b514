# The FSP paper's data-constrained comparison. Run it with `foresight study --submit`.
extends: 8b-repeated
sweep:
  objectives: [ntp, mtp, ds_mtp, fsp_bow, fsp_revlm]

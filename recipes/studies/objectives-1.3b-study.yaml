# Every objective with its defaults, at NTP's tokens and at its FLOPs. Run it with `foresight study --submit`.
extends: 1.3b-ntp
train: {micro_batch: 8}  # so that BST fits
sweep:
  objectives: [ntp, nextlat, fsp_revlm, fsp_bow, mtp, ds_mtp, jtp, mtp_skip, bst, soft_mtp, top, nitp]
  equal: [tokens, flops]

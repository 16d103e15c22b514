# Run it with `foresight study`.
extends: siblings
sweep:
  objectives: [ntp, mtp, fsp_bow, fsp_revlm]
  seeds: [1, 2, 3]

# Run it with `foresight study`.
extends: siblings-small
sweep:
  objectives: [ntp, fsp_revlm]
  seeds: [1, 2, 3]

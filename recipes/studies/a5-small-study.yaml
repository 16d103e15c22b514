# Run it with `foresight study`.
extends: a5-small
sweep:
  objectives: [ntp, nextlat]
  seeds: [1, 2, 3]

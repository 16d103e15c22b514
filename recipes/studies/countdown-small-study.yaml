# Run it with `foresight study`.
extends: countdown-small
sweep:
  objectives: [ntp, nextlat]
  seeds: [1, 2, 3]

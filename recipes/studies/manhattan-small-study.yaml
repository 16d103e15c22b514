# Run it with `foresight study`.
extends: manhattan-small
sweep:
  objectives: [ntp, nextlat]
  seeds: [1, 2, 3]

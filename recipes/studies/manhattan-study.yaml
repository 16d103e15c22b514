# Run it with `foresight study`.
extends: manhattan
objectives:
  mtp: {horizon: 8}
  jtp: {horizon: 8}
sweep:
  objectives: [ntp, mtp, jtp, nextlat]
  seeds: [1, 2, 3]

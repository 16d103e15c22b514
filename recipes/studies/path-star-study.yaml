# Run it with `foresight study`.
extends: path-star
objectives:
  mtp: {horizon: 3}
  jtp: {horizon: 3}
sweep:
  objectives: [ntp, mtp, jtp, nextlat]
  seeds: [1, 2, 3]

# Run it with `foresight study`.
extends: path-star-small-nextlat
objectives:
  fsp_bow: {tau: null, weighting: uniform}
sweep:
  objectives: [ntp, fsp_bow, nextlat]
  seeds: [1, 2, 3]

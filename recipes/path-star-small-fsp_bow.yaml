# The bag is the rest of the path.
extends: path-star-small-ntp
objectives:
  fsp_bow: {tau: null, weighting: uniform}

# The bag is the rest of the path. At this size the model has stayed at chance: see docs/results.md.
extends: path-star-small-ntp
objectives:
  fsp_bow: {tau: null, weighting: uniform}

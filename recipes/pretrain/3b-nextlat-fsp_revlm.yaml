# The headline job: a reverse model, then NextLat and FSP-RevLM together.
extends: 3b-ntp
objectives:
  nextlat: {horizon: 1}
  fsp_revlm: on

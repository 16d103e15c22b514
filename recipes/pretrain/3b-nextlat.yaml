# NextLat.
extends: 3b-ntp
objectives:
  nextlat: {horizon: 1}

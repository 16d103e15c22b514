# NextLat.
extends: 8b-ntp
objectives:
  nextlat: {horizon: 1}

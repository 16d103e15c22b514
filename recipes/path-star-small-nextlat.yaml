# Its losses begin once the model has learnt to copy edges. That delay is ours.
extends: path-star-small-ntp
objectives:
  nextlat: {horizon: 2, hidden: 64, schedule: [[900, 0], [901, 1]]}

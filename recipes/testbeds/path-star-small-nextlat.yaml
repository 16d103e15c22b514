# Its losses begin once the model has learnt to copy edges. That delay is ours. Expect thousands of steps at chance.
extends: path-star-small-ntp
objectives:
  nextlat: {horizon: 3, hidden: 64, schedule: [[800, 0], [801, 1]], backbone_weight: 1, backbone_warmup: 0}

# Next implicit token prediction.
extends: 8b-ntp
objectives:
  nitp: {backbone_weight: 1, backbone_warmup: 0}

# Next implicit token prediction.
extends: 1.3b-ntp
objectives:
  nitp: {backbone_weight: 1, backbone_warmup: 0}

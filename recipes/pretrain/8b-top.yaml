# Token order prediction, over the rest of each document.
extends: 8b-ntp
objectives:
  top: {backbone_weight: 1, backbone_warmup: 0}

# FSP with a bag of the next words.
extends: 3b-ntp
objectives:
  fsp_bow: {tau: 12, backbone_weight: 1, backbone_warmup: 0}

# MTP with one auxiliary head, as the FSP paper compares it.
extends: 8b-ntp
objectives:
  mtp: {horizon: 1, backbone_weight: 1, backbone_warmup: 0}

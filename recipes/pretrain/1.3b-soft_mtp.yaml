# Soft MTP, with three heads.
extends: 1.3b-ntp
objectives:
  soft_mtp: {backbone_weight: 1, backbone_warmup: 0}

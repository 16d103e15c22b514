# DeepSeek-V3's MTP with one link, as the FSP paper compares it.
extends: 8b-ntp
objectives:
  ds_mtp: {horizon: 1, backbone_weight: 1, backbone_warmup: 0}

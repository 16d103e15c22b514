# FSP in two stages: a reverse model of the same size, then the student.
extends: 3b-ntp
objectives:
  fsp_revlm: {backbone_weight: 1, backbone_warmup: 0}

# The bag is the rest of the path. The high weight and learning rate make the shared layers find it: otherwise the head finds it
# alone, and the model stays at chance.
extends: path-star-small-ntp
objectives:
  fsp_bow: {tau: null, weighting: uniform, weight: 16, backbone_weight: 1, backbone_warmup: 0}
train: {steps: 4000, global_batch: 64, micro_batch: 64}
optimizer: {lr: 8e-3, weight_decay: 0.3, decay_fraction: 0.3}

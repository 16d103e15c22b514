# Muon, and a gradient into the backbone that rises to its full strength while the model learns to copy edges, are ours.
extends: path-star-small-ntp
objectives:
  nextlat: {horizon: 3, hidden: 64, backbone_weight: 1, backbone_warmup: 750}
train: {steps: 4000}
optimizer: {name: muon, lr: 4e-3}

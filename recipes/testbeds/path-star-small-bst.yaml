# The paper's pure form, with every pair of a path: no NTP, and decoding from the belief state. Muon, the weight decay
# and a backward encoder of one layer are ours.
extends: path-star-small-ntp
objectives:
  ntp: {weight: 0}
  bst: {min_gap: 2, pairs: 1, layers: 1, hidden: 256}
train: {steps: 4000}
optimizer: {name: muon, lr: 3e-3, weight_decay: 0.5, decay_fraction: 0.5}

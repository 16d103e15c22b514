# The paper's pure form, with every pair of a path: no NTP, and decoding from the belief state.
extends: path-star-small-ntp
objectives:
  ntp: {weight: 0}
  bst: {min_gap: 2, pairs: 1}
train: {steps: 2000, global_batch: 64, micro_batch: 64}
optimizer: {name: muon, lr: 6e-3}

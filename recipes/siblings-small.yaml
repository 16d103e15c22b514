# Sibling discovery in 2 components, for a CPU.
extends: path-star-small-ntp
data:
  testbed: {name: siblings, components: 2, parents: 8, children: 48, family: 8, train_size: 50000, test_size: 500}
objectives:
  fsp_revlm: on
train: {steps: 800, global_batch: 64, micro_batch: 64}
validation: {every: 50}

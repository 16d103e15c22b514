# Sibling discovery, with the model and optimizer of the FSP paper's path-star. The graph's sizes and the steps are ours.
model: {dim: 384, layers: 12, heads: 6}
data:
  testbed: {name: siblings, components: 6, parents: 16, children: 128, family: 16}
objectives:
  fsp_revlm: {backbone_weight: 1, backbone_warmup: 0}
train: {steps: 20000, global_batch: 256, micro_batch: 256}
optimizer: {lr: 3e-4, schedule: constant}
parallel: {dp: 1}
validation: {every: 200}

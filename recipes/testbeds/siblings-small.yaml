# Sibling discovery in 2 components, for a CPU.
model: {dim: 64, layers: 3, heads: 4, init_std: 0.08, rope_theta: 100}
data:
  testbed: {name: siblings, components: 2, parents: 6, children: 24, family: 6, train_size: 50000, test_size: 500}
objectives:
  fsp_revlm: {backbone_weight: 1, backbone_warmup: 0}
train: {steps: 2000, global_batch: 64, micro_batch: 64, precision: fp32}
optimizer: {lr: 2e-3, warmup_steps: 50, schedule: wsd, decay_fraction: 0.3}
parallel: {device: cpu}
validation: {every: 100, rows: 256}
checkpoint: {every: 500}

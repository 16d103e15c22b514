# A generated city of 36 corners, for a CPU.
model: {dim: 64, layers: 3, heads: 4, init_std: 0.08, rope_theta: 100}
data:
  testbed: {name: manhattan, city_size: 6, max_tokens: 28, train_size: 100000, test_size: 500}
objectives:
  nextlat: {horizon: 2, hidden: 128, lambda_kl: 0.1, backbone_weight: 1, backbone_warmup: 0}
train: {steps: 1500, global_batch: 64, micro_batch: 64, precision: fp32}
optimizer: {lr: 6e-3, warmup_steps: 50, schedule: wsd, decay_fraction: 0.1}
parallel: {device: cpu}
validation: {every: 500, rows: 256}
checkpoint: {every: 500}

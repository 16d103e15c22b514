# Path-star G(2,4) with 10 labels, for a CPU. Chance is 50%.
model: {dim: 64, layers: 3, heads: 4, ffn_dim: 128, init_std: 0.08, rope_theta: 100}
data:
  testbed: {name: path_star, arms: 2, length: 4, labels: 10, train_size: 200000, test_size: 1000}
train: {steps: 8000, global_batch: 128, micro_batch: 128, precision: fp32}
optimizer: {lr: 2e-3, warmup_steps: 50, schedule: wsd, decay_fraction: 0.1}
parallel: {device: cpu}
validation: {every: 250, rows: 256}
checkpoint: {every: 500}

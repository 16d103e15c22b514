# A5 at length 4, tested at 12, for a CPU.
model: {dim: 128, layers: 2, heads: 4, init_std: 0.05, rope_theta: 100}
data:
  testbed: {name: a5, length: 4, test_length: 12, train_size: 500000}
objectives:
  nextlat: {horizon: 1, hidden: 384, lambda_kl: 0}
train: {steps: 10000, global_batch: 256, micro_batch: 256, precision: fp32}
optimizer: {lr: 2e-3, warmup_steps: 50, schedule: wsd, decay_fraction: 0.3, final_ratio: 0}
parallel: {device: cpu}
validation: {every: 500, rows: 256}

# A5 at length 4, tested at 12, for a CPU. NextLat's weight falls once the transformer has learnt the task, which is ours.
model: {dim: 128, layers: 2, heads: 4, ffn_dim: 256, init_std: 0.05, rope_theta: 100}
data:
  testbed: {name: a5, length: 4, test_length: 12, train_size: 500000}
objectives:
  nextlat: {horizon: 3, hidden: 256, lambda_kl: 0, schedule: [[4000, 1], [4500, 0.1]], backbone_weight: 1, backbone_warmup: 0}
train: {steps: 8000, global_batch: 256, micro_batch: 256, precision: fp32}
optimizer: {lr: 2e-3, weight_decay: 0.3, warmup_steps: 50, schedule: wsd, decay_fraction: 0.3, final_ratio: 0}
parallel: {device: cpu}
validation: {every: 500, rows: 256}

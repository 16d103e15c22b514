# A5 with the NextLat paper's settings.
model: {dim: 512, layers: 2, heads: 8}
data:
  testbed: {name: a5, length: 12, test_length: 36, train_size: 1000000, test_size: 2000}
objectives:
  nextlat: {horizon: 1, hidden: 1024, lambda_kl: 0, backbone_weight: 1, backbone_warmup: 0}
train: {steps: 400000, global_batch: 1024, micro_batch: 1024}
optimizer: {lr: 1e-4, weight_decay: 0.01, schedule: constant}
parallel: {dp: 1}
validation: {every: 10000}

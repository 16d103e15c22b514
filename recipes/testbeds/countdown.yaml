# Countdown with the NextLat paper's settings. It also has horizons of 1 and 4.
model: {dim: 768, layers: 12, heads: 12}
data:
  testbed: {name: countdown, train_size: 500000, test_size: 10000}
objectives:
  nextlat: {horizon: 8, hidden: 768, lambda_h: 2, backbone_weight: 1, backbone_warmup: 0}
train: {steps: 100000, global_batch: 1024, micro_batch: 512}
optimizer: {lr: 3e-4, schedule: constant}
parallel: {dp: 1}
validation: {every: 5000}

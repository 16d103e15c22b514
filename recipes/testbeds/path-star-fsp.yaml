# Path-star G(2,6) with the FSP paper's settings. It also has G(2,8). The steps are ours.
model: {dim: 384, layers: 12, heads: 6}
data:
  testbed: {name: path_star, arms: 2, length: 6, labels: 50, train_size: 200000, test_size: 20000}
objectives:
  fsp_bow: {tau: null, weighting: uniform, backbone_weight: 1, backbone_warmup: 0}
train: {steps: 100000, global_batch: 256, micro_batch: 256}
optimizer: {lr: 3e-4, schedule: constant}
parallel: {dp: 1}
validation: {every: 5000}

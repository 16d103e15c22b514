# Path-star G(5,5) with the NextLat paper's settings. It also has G(2,10) and G(7,7). The horizon is the length less 2.
model: {dim: 384, layers: 12, heads: 6}
data:
  testbed: {name: path_star, arms: 5, length: 5, labels: 100, train_size: 200000, test_size: 20000}
objectives:
  nextlat: {horizon: 3, hidden: 384, backbone_weight: 1, backbone_warmup: 0}
train: {steps: 20000, global_batch: 512, micro_batch: 512, clip: 100}
optimizer: {lr: 5e-4, schedule: constant}
parallel: {dp: 1}

# Manhattan with the NextLat paper's settings, on a generated city of its size. For the real one, set data.testbed.streets.
model: {dim: 384, layers: 48, heads: 8}
data:
  testbed: {name: manhattan, train_size: 5000000, test_size: 1000}
objectives:
  nextlat: {horizon: 8, hidden: 1536, lambda_kl: 0.1, backbone_weight: 1, backbone_warmup: 0}
train: {steps: 400000, global_batch: 256, micro_batch: 256, clip: null}
optimizer: {lr: 1e-4, weight_decay: 0.01, schedule: constant}
parallel: {dp: 1}
validation: {every: 20000}

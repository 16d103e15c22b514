# A generated city of 36 corners, for a CPU.
extends: path-star-small-ntp
data:
  testbed: {name: manhattan, city_size: 6, max_tokens: 28, train_size: 100000, test_size: 500}
objectives:
  nextlat: {horizon: 2, hidden: 128, lambda_kl: 0.1}
train: {steps: 1500, global_batch: 64, micro_batch: 64}
validation: {every: 500}

# Countdown with numbers up to 12, for a CPU.
extends: path-star-small-ntp
data:
  testbed: {name: countdown, largest_number: 12, largest_result: 100, train_size: 50000, test_size: 500}
objectives:
  nextlat: {horizon: 2, hidden: 64, lambda_h: 2}
train: {steps: 1500, global_batch: 64, micro_batch: 64}
validation: {every: 500}

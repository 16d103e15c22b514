# The smallest recipe: NTP alone, in seconds on a CPU. Set data.path to train it on a dataset of your own.
model:
  dim: 64
  layers: 4
  heads: 4
  kv_heads: 2
data:
  prepare:
    sources: [python-stdlib]
    vocab_size: 512
    seq_len: 64
train:
  steps: 20
  global_batch: 8
  micro_batch: 1
  precision: fp32
optimizer:
  lr: 3e-3
  warmup_steps: 2
validation:
  every: 100
  rows: 16
checkpoint:
  every: 100

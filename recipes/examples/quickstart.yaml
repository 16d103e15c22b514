# The two-phase job at laptop size: a reverse model, then a student with NextLat and FSP-RevLM, on two pipeline
# stages. The corpus is the source of your own Python's standard library.
model:
  dim: 128
  layers: 4
  heads: 4
  kv_heads: 2
data:
  prepare:
    sources: [python-stdlib]
    vocab_size: 2048
    seq_len: 128
    val_fraction: 0.03
objectives:
  nextlat:
    horizon: 1
  fsp_revlm:
    weight: 1
parallel:
  pp: 2
  device: cpu  # so that it also runs where there is just one GPU
train:
  steps: 200
  global_batch: 16
  micro_batch: 4
  precision: fp32
optimizer:
  name: muon
  lr: 1.2e-2
  warmup_steps: 20
validation:
  every: 100
  rows: 64
checkpoint:
  every: 50

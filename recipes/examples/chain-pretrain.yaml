# The first of four phases, for a CPU: pretrain, anneal, lengthen and fine-tune. Each later one branches from the last.
model: {dim: 96, layers: 4, heads: 4, kv_heads: 2, rope_theta: 10000}
data:
  prepare: {sources: [python-stdlib], vocab_size: 1024, seq_len: 128, val_fraction: 0.03}
objectives:
  nextlat: {horizon: 2}
train: {steps: 300, global_batch: 8, micro_batch: 4, precision: fp32}
optimizer: {name: muon, lr: 6e-3, warmup_steps: 20, schedule: constant}
parallel: {device: cpu}
validation: {rows: 64}

# The data-constrained comparison, for a CPU: 16,384 tokens of Python, 24 times. Run it with `foresight study`.
# At the usual weight decay every objective overfits. docs/results.md also compares them at their best.
model: {dim: 64, layers: 4, heads: 4, kv_heads: 2}
data:
  prepare: {sources: [python-stdlib], vocab_size: 512, seq_len: 64}
  unique_tokens: 16384
train: {epochs: 24, global_batch: 16, micro_batch: 16, precision: fp32}
optimizer: {lr: 3e-3, warmup_steps: 16, schedule: constant}
parallel: {device: cpu}
validation: {every: 16, rows: 64}
sweep:
  objectives:
    ntp:
    mtp: {objectives: {mtp: &paper {backbone_weight: 1, backbone_warmup: 0}}}
    fsp_bow: {objectives: {fsp_bow: *paper}}
    nextlat: {objectives: {nextlat: *paper}}
    fsp_revlm: {objectives: {fsp_revlm: *paper}}
    fsp_revlm-quarter: {objectives: {fsp_revlm: *paper}, teacher: {model: {dim: 32}}}

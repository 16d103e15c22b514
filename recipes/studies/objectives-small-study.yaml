# Every objective at NTP's tokens and at its FLOPs, for a CPU. Each has its defaults, but for a warm-up that fits so
# short a run. Run it with `foresight study`.
model: {dim: 64, layers: 4, heads: 4, kv_heads: 2}
data:
  prepare: {sources: [python-stdlib], vocab_size: 512, seq_len: 64, val_fraction: 0.03}
train: {steps: 400, global_batch: 8, micro_batch: 8, precision: fp32}
optimizer: {name: muon, lr: 6e-3, warmup_steps: 20}
parallel: {device: cpu}
validation: {rows: 256}
sweep:
  objectives:
    ntp:
    nextlat: {objectives: {nextlat: &soon {backbone_warmup: 40}}}
    fsp_revlm: {objectives: {fsp_revlm: *soon}}
    fsp_bow: {objectives: {fsp_bow: *soon}}
    mtp: {objectives: {mtp: *soon}}
    ds_mtp: {objectives: {ds_mtp: *soon}}
    jtp: {objectives: {jtp: *soon}}
    mtp_skip: {objectives: {mtp_skip: *soon}}
    bst: {objectives: {bst: *soon}}
    soft_mtp: {objectives: {soft_mtp: *soon}}
    top: {objectives: {top: *soon}}
    nitp: {objectives: {nitp: *soon}}
  equal: [tokens, flops]
  seeds: [1, 2, 3]

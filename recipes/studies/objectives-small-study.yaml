# Every objective with its defaults, at NTP's tokens and at its FLOPs, for a CPU. Run it with `foresight study`.
model: {dim: 64, layers: 4, heads: 4, kv_heads: 2}
data:
  prepare: {sources: [python-stdlib], vocab_size: 512, seq_len: 64, val_fraction: 0.03}
train: {steps: 400, global_batch: 8, micro_batch: 8, precision: fp32}
optimizer: {name: muon, lr: 6e-3, warmup_steps: 20}
parallel: {device: cpu}
validation: {rows: 256}
sweep:
  objectives: [ntp, nextlat, fsp_revlm, fsp_bow, mtp, ds_mtp, jtp, mtp_skip, bst, soft_mtp, top, nitp]
  equal: [tokens, flops]
  seeds: [1, 2, 3]

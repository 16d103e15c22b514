# 100M parameters on 2B tokens of FineWeb-Edu, for one GPU. Add objectives on the command line.
extends: 1.3b-ntp
model: {dim: 640, layers: 14, heads: 10, tie_embeddings: true}
data:
  mixture:
    web:
      path: data/gpt2/fineweb-edu-10b
      prepare: {config: sample-10BT}
train: {tokens: 2e9, global_batch: 256}
optimizer: {lr: 1e-3, warmup_steps: 300}
parallel: {dp: null}
validation: {every: 500, rows: 1024}
checkpoint: {every: 500, keep_every: 0}

# Llama 3.2 3B's shape on 250B tokens, on 64 GPUs of 80 GB.
extends: 8b-ntp
model: {dim: 3072, layers: 28, heads: 24, kv_heads: 8, ffn_dim: 8192, tie_embeddings: true}
data: {mixture: {edu: {weight: 85}, web: null}}
train: {tokens: 250e9}
parallel: {dp: 64, zero: 1}
checkpoint: {keep_every: 10000}

# 20B tokens in rows of 32,768, with Llama 3.1's scaling of the rotary positions.
extends: 8b-chain-pretrain
branch_from: runs/8b-chain-anneal
model:
  rope_scaling: {factor: 8, low_freq_factor: 1, high_freq_factor: 4, original_max_position_embeddings: 8192}
data:
  mixture:
    web: null
    edu: {path: data/llama3-32k/edu, weight: 50, prepare: {seq_len: 32768}}
    code: {path: data/llama3-32k/code, weight: 35, prepare: {seq_len: 32768}}
    maths: {path: data/llama3-32k/maths, weight: 15, prepare: {seq_len: 32768}}
train: {steps: 243000, global_batch: 128}
optimizer: {lr: 3e-5}
parallel: {dp: 32, tp: 4}

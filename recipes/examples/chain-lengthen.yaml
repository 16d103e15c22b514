# Rows four times as long, with slower rotary positions.
extends: chain-pretrain
branch_from: runs/chain-anneal
model: {rope_theta: 50000}
data:
  prepare: {seq_len: 512}
train: {steps: 380, global_batch: 4, micro_batch: 2}
optimizer: {lr: 1.2e-3}

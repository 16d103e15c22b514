# The code goes on from its place, documented functions join it, and the learning rate falls.
extends: chain-pretrain
branch_from: runs/chain-pretrain
data:
  mixture:
    code: {path: runs/chain-pretrain/data/rows, weight: 3}
    functions:
      path: runs/chain-anneal/data/functions
      prepare: {sources: [python-stdlib], chat: true, vocab_size: 1024, seq_len: 128, val_fraction: 0.03}
train: {steps: 350, global_batch: 16}
optimizer: {schedule: wsd, decay_steps: 50, final_ratio: 0.2}

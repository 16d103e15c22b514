# Fine-tunes on chats, scoring only the assistant's turns. The base tokenizer has no template, so they get the plain one.
extends: 8b-chain-lengthen
branch_from: runs/8b-chain-lengthen
data:
  prepare: {sources: ["hf:allenai/tulu-3-sft-mixture"], chat: true, vocab_size: 128256, seq_len: 8192, val_fraction: 0.002}
train: {steps: 244000}
optimizer: {lr: 1e-5, schedule: wsd, decay_steps: 1000, final_ratio: 0}
parallel: {dp: 128, tp: 1}

# The NextLat paper's 1.3B model on 100B tokens of FineWeb-Edu, on 8 GPUs. The feed-forward width, and decaying to
# zero, are our reading of it. Skipping spikes is ours.
model: {dim: 2048, layers: 22, heads: 16}
data:
  mixture:
    web:
      path: data/gpt2/fineweb-edu-100b
      prepare:
        sources: ["hf:HuggingFaceFW/fineweb-edu"]
        config: sample-100BT
        tokenizer: openai-community/gpt2
        vocab_size: 50257
        seq_len: 1024
        val_fraction: 0.0005
train: {tokens: 100e9, global_batch: 512, micro_batch: 16, spike_factor: 10}
optimizer: {lr: 4e-4, schedule: wsd, warmup_steps: 1907, decay_fraction: 0.1, final_ratio: 0}
parallel: {dp: 8}
speed: {compile: true}
validation: {every: 2000, rows: 4096}
checkpoint: {every: 2000, keep_every: 20000}

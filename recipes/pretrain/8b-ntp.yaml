# Llama 3 8B on 1T tokens of web text, code and maths, on 128 GPUs of 80 GB. The sizes are the FSP paper's; the
# mixture and the optimizer's settings are ours. The tokenizer is gated: accept its licence and log in to the hub.
model: {dim: 4096, layers: 32, heads: 32, kv_heads: 8, ffn_dim: 14336}
# Both web sources are deduplicated across crawls, and each source is read 1 to 1.5 times.
data:
  mixture:
    edu:
      path: data/llama3-unique/edu
      weight: 25
      prepare: &llama3
        sources: ["hf:HuggingFaceTB/smollm-corpus"]
        config: fineweb-edu-dedup
        tokenizer: meta-llama/Meta-Llama-3-8B
        vocab_size: 128256
        seq_len: 8192
        val_fraction: 0.0005
        dedup: true
    web:
      path: data/llama3-unique/web
      weight: 60
      prepare: {<<: *llama3, sources: ["hf:tiiuae/falcon-refinedweb"], config: null, text_column: content}
    code:
      path: data/llama3-unique/code
      weight: 10
      prepare: {<<: *llama3, sources: ["hf:common-pile/stackv2_edu_filtered"], config: null}
    maths:
      path: data/llama3-unique/maths
      weight: 5
      prepare: {<<: *llama3, sources: ["hf:HuggingFaceTB/finemath"], config: finemath-3plus}
train: {tokens: 1e12, global_batch: 512, micro_batch: 1, spike_factor: 10}
optimizer: {lr: 3e-4, warmup_steps: 2000}
parallel: {dp: 128, zero: 2, sequence: true}  # `--nodes` adds tensor ranks once there are more GPUs than rows
speed: {compile: true, recompute: selective}
validation: {every: 2000, rows: 512}
checkpoint: {every: 250, keep: 2, keep_every: 25000}

# Fits a NextLat drafter to a frozen, pretrained Llama, for `foresight generate`. For another Llama, set
# model.init_from. Text like what the model will write suits it best: set data.prepare.sources.
model:
  init_from: HuggingFaceTB/SmolLM2-135M
  frozen: true
data:
  prepare:
    sources: [python-stdlib]
    seq_len: 256
objectives:
  nextlat: {horizon: 2}
train: {steps: 2000, global_batch: 8, micro_batch: 8, precision: fp32}
optimizer: {lr: 2e-3, warmup_steps: 10, weight_decay: 0}
validation: {every: 500, rows: 8}
checkpoint: {every: 500}

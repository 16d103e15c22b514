# Large weights and steps, so that every parameter matters after one step. A large epsilon keeps Adam's update smooth
# in the gradient, and sensitive to its scale.
model: {dim: 32, layers: 4, heads: 4, kv_heads: 2, ffn_dim: 45, init_std: 0.15, rope_theta: 100}
train: {steps: 2, global_batch: 8, micro_batch: 1, precision: fp32, clip: 0}
optimizer: {lr: 0.03, eps: 1e-3, schedule: constant}
checkpoint: {every: 1, keep: 100}

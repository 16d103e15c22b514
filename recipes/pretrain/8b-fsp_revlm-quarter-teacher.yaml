# A teacher of 2B parameters.
extends: 8b-fsp_revlm
teacher:
  model: {dim: 2560, layers: 20, heads: 20, kv_heads: 4, ffn_dim: 7168}

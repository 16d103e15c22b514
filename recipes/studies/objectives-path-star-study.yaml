# The path-star column of objectives-small-study: every objective beside NTP, at equal tokens. Run it with `foresight study`.
# FSP-BoW has its own small recipe, and BST that of its own but for the schedule. The others share NextLat's optimizer and warm-up, and are not tuned.
extends: path-star-small-ntp
train: {steps: 2000}
optimizer: {name: muon, lr: 4e-3}
sweep:
  objectives:
    ntp:
    nextlat: {objectives: {nextlat: {horizon: 3, hidden: 64, <<: &full {backbone_weight: 1, backbone_warmup: 750}}}}
    fsp_revlm: {objectives: {fsp_revlm: *full}}
    fsp_bow:
      objectives: {fsp_bow: {tau: null, weighting: uniform, weight: 16, backbone_weight: 1, backbone_warmup: 0}}
      train: {steps: 4000, global_batch: 64, micro_batch: 64}
      optimizer: {name: adamw, lr: 8e-3, weight_decay: 0.3, decay_fraction: 0.3}
    mtp: {objectives: {mtp: {horizon: 2, <<: *full}}}
    ds_mtp: {objectives: {ds_mtp: {horizon: 2, <<: *full}}}
    jtp: {objectives: {jtp: {horizon: 2, <<: *full}}}
    mtp_skip: {objectives: {mtp_skip: {tau: 3, <<: *full}}}
    bst:
      objectives: {ntp: {weight: 0}, bst: {min_gap: 2, pairs: 1, layers: 1, hidden: 256}}
      optimizer: {lr: 3e-3, weight_decay: 0.5}
    soft_mtp: {objectives: {soft_mtp: {horizon: 2, <<: *full}}}
    top: {objectives: {top: *full}}
    nitp: {objectives: {nitp: *full}}
  seeds: [11, 12, 13]

# The path-star column of objectives-small-study: every objective beside NTP, with one optimizer and a short budget.
# Run it with `foresight study`.
extends: path-star-small-ntp
train: {steps: 1500, global_batch: 64, micro_batch: 64}
optimizer: {name: muon, lr: 4e-3, weight_decay: 0.5}
validation: {every: 750}
sweep:
  objectives:
    ntp:
    nextlat: {objectives: {nextlat: {horizon: 2, hidden: 64, <<: &full {backbone_weight: 1, backbone_warmup: 250}}}}
    fsp_revlm: {objectives: {fsp_revlm: *full}}
    fsp_bow: {objectives: {fsp_bow: {tau: null, weighting: uniform, <<: *full}}}
    mtp: {objectives: {mtp: {horizon: 2, <<: *full}}}
    ds_mtp: {objectives: {ds_mtp: {horizon: 2, <<: *full}}}
    jtp: {objectives: {jtp: {horizon: 2, <<: *full}}}
    mtp_skip: {objectives: {mtp_skip: {tau: 3, <<: *full}}}
    bst: {objectives: {bst: {min_gap: 2, pairs: 1, layers: 1, hidden: 256, <<: *full}}}
    soft_mtp: {objectives: {soft_mtp: {horizon: 2, <<: *full}}}
    top: {objectives: {top: *full}}
    nitp: {objectives: {nitp: *full}}
  seeds: [1, 2, 3]

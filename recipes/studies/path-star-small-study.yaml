# The three small recipes, and NTP again with each of the others' optimizers. Run it with `foresight study`.
extends: path-star-small-ntp
sweep:
  objectives:
    ntp:
    ntp-muon: &muon
      train: {steps: 4000}
      optimizer: {name: muon, lr: 4e-3}
    nextlat:
      <<: *muon
      objectives:
        nextlat: {horizon: 3, hidden: 64, backbone_weight: 1, backbone_warmup: 750}
    ntp-fast: &fast
      train: {steps: 4000, global_batch: 64, micro_batch: 64}
      optimizer: {lr: 8e-3, weight_decay: 0.3, decay_fraction: 0.3}
    fsp_bow:
      <<: *fast
      objectives:
        fsp_bow: {tau: null, weighting: uniform, weight: 16, backbone_weight: 1, backbone_warmup: 0}
  seeds: [1, 2, 3]

# The Belief State Transformer beside NTP, so that the export is a plain Llama. For its paper's form, add
# objectives.ntp.weight=0. The cap on pairs is ours.
extends: 8b-ntp
objectives:
  bst: {pairs: 2, backbone_weight: 1, backbone_warmup: 0}
parallel: {dp: 64, tp: 2, zero: 3}  # with the backward encoder, it has 15.5B parameters
speed: {recompute: none}

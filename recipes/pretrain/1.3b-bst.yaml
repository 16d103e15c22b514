# The Belief State Transformer beside NTP, so that the export is a plain Llama. For its paper's form, add
# objectives.ntp.weight=0. The cap on pairs is ours.
extends: 1.3b-ntp
objectives:
  bst: {pairs: 4, backbone_weight: 1, backbone_warmup: 0}
train: {micro_batch: 8}

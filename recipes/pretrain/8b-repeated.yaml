# The data-constrained setting: 50B unique tokens, 20 times.
extends: 8b-ntp
data: {unique_tokens: 50e9}
train: {epochs: 20}

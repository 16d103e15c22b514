# The data-constrained setting: 50B unique tokens, 20 times. It has one web source, since two could share pages.
extends: 8b-ntp
data: {mixture: {edu: {weight: 85}, web: null}, unique_tokens: 50e9}
train: {epochs: 20}

# 0.1T tokens with more of the best sources, each going on from its place, while the learning rate falls.
extends: 8b-chain-pretrain
branch_from: runs/8b-chain-pretrain
data:
  mixture: {edu: {weight: 50}, web: {weight: 15}, code: {weight: 20}, maths: {weight: 15}}
train: {steps: 238000}
optimizer: {schedule: wsd, decay_steps: 23000}

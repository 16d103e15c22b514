# The first of four phases at 8B: 0.9T tokens at a constant learning rate. Each later one branches from the last.
extends: 8b-nextlat
train: {steps: 215000}
optimizer: {schedule: constant}

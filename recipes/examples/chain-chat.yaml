# Fine-tunes on chats, scoring only the answers.
# Then: foresight generate runs/chain-chat --chat --prompt "Return the name."
extends: chain-lengthen
branch_from: runs/chain-lengthen
data:
  prepare: {chat: true}
train: {steps: 440}
optimizer: {schedule: wsd, decay_steps: 30}

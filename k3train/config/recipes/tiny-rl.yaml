# RL from random weights, on rewards alone; learns to answer "372>" with its largest digit.
model:
  preset: tiny
  num_hidden_layers: 4
data:
  seq_len: 64
  holdout: 0.1
rl:
  tasks: [builtin:digits]
  prompts: 16
  answers: 16
  max_new_tokens: 8
  workers: 1
  snapshot_kb: 1
train:
  steps: 150
  micro_batch: 64
  dtype: float32
  device: cpu
  eval_every_steps: 25
  eval_sequences: 200
optim:
  lr: 3e-3
  schedule: wsd
  warmup_steps: 5
  weight_decay: 0
checkpoint:
  every_steps: 50

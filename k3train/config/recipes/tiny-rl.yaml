# RL from random weights, on rewards alone; learns to answer "372>" with its first digit.
model:
  preset: tiny
  num_hidden_layers: 2
  attn_res_block_size: 1
data:
  seq_len: 64
  holdout: 0.1
rl:
  # One prompt in five has room for a long answer, so that some rollouts pause in every step.
  tasks:
    - {path: builtin:digits, weight: 4, max_new_tokens: 5}
    - {path: builtin:digits, weight: 1, max_new_tokens: 12}
  prompts: 24
  answers: 16
  workers: 1
train:
  steps: 180
  micro_batch: 64
  dtype: float32
  device: cpu
  eval_every_steps: 20
  eval_sequences: 200
optim:
  lr: 3e-3
  schedule: wsd
  warmup_steps: 5
  weight_decay: 0
checkpoint:
  every_steps: 20

# RL from the SFT model of k3 chain, on one of two tasks; learns to answer "up 372" with "up 237".
model:
  preset: tiny
  pretrained: runs/chain/sft
  num_hidden_layers: 3
  full_attn_layers: [2, 3]
  attn_res_block_size: 1
  num_nextn_predict_layers: 1
data:
  seq_len: 104
  holdout: 0.1
rl:
  # A task of weight 0 is only validated.
  tasks:
    - {path: builtin:sorting, options: {way: up}, domain: up, weight: 1}
    - {path: builtin:sorting, options: {way: down}, domain: down, weight: 0}
  prompts: 8
  answers: 8
  workers: 1
  snapshot_kb: 1
train:
  steps: 30
  micro_batch: 32
  dtype: float32
  device: cpu
  qat: true
  eval_every_steps: 15
  eval_sequences: 288
optim:
  lr: 1e-3
  schedule: wsd
  warmup_steps: 2
  decay_fraction: 0.4
  weight_decay: 0
checkpoint:
  every_steps: 10

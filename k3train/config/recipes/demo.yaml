# Learns to write Python in under three minutes on two CPU cores.
model:
  preset: demo
data:
  sources: [builtin:python-stdlib]
  seq_len: 256
train:
  steps: 300
  global_batch: 8
  micro_batch: 4
  dtype: float32
  device: cpu
  eval_every_steps: 100
optim:
  lr: 6e-3
  schedule: wsd
  warmup_steps: 10
  decay_fraction: 0.4
checkpoint:
  every_steps: 100

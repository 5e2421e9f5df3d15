# Learns to write Python in a minute or two on two CPU cores.
model:
  preset: demo
data:
  sources: [builtin:python-stdlib]
  seq_len: 128
train:
  steps: 120
  global_batch: 16
  micro_batch: 4
  dtype: float32
  device: cpu
  eval_every_steps: 40
optim:
  lr: 6e-3
  schedule: wsd
  warmup_steps: 10
  decay_fraction: 0.4
checkpoint:
  every_steps: 40

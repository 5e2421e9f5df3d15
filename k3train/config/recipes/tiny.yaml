# The smallest text model with every kind of layer; seconds on one CPU core.
model:
  preset: tiny
data:
  sources: [builtin:python-stdlib]
  seq_len: 64
train:
  steps: 20
  global_batch: 8
  micro_batch: 1
  dtype: float32
  device: cpu
  eval_sequences: 8
optim:
  lr: 3e-3
checkpoint:
  every_steps: 10

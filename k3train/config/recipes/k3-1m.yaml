# The 1M phase, on 1,024 H100s. Give it the run.dir of k3-256k, and long documents in data.sources.
#
# Moonshot's: the length, and that it ends the cooldown.
# Ours: 1,000 more steps of 64M tokens, in which the rate falls in a line to 0; the layout.
extends: k3-pretrain
run:
  next_stage: true
data:
  seq_len: 1048576
train:
  steps: 251000
  global_batch: 64
  eval_sequences: 8
  eval_source_sequences: 1
optim:
  lr: 5e-6
  schedule: wsd
  decay_steps: 1000
  min_lr_ratio: 0
parallel:
  tp: 8
  cp: 16
  pp: 1
  virtual_stages: 1
  ep: 64
  sharding: zero3
memory:
  activations: recompute
  mla: offload
  offload_window: 2
  optimizer: device

# The 256K phase, on 1,024 H100s. Give it the run.dir of k3-64k, and long documents in data.sources.
#
# Moonshot's: the length, and that it begins the cooldown.
# Ours: 5,000 more steps of 64M tokens, in which the rate falls in a line to 5e-6; the layout.
extends: k3-pretrain
run:
  next_stage: true
data:
  seq_len: 262144
train:
  steps: 250000
  global_batch: 256
  eval_sequences: 32
  eval_source_sequences: 4
optim:
  lr: 2e-5
  schedule: wsd
  decay_steps: 5000
  min_lr_ratio: 0.25
parallel:
  tp: 8
  cp: 16
  pp: 8
  ep: 64
memory:
  feed_forward: recompute

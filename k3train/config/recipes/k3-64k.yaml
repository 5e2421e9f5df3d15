# The 64K phase, on 1,024 H100s. Give it the run.dir of k3-pretrain, and long documents in data.sources.
#
# Moonshot's: the length, and that it is the second phase of pre-training.
# Ours: 15,000 more steps of the same 64M tokens, at the rate at which k3-pretrain ends; the layout, whose 24
# pipeline stages have one MLA layer each.
extends: k3-pretrain
run:
  next_stage: true
data:
  seq_len: 65536
train:
  steps: 245000
  global_batch: 1024
  eval_sequences: 128
  eval_source_sequences: 16
optim:
  lr: 2e-5
  schedule: constant
parallel:
  cp: 8
  pp: 8
  ep: 64

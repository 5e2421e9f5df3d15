# The full 2.8T-parameter model at 8K tokens. Set data.sources.
#
# Moonshot's figures: the model, the length, the cosine schedule with 1% warm-up, the weight decay.
# The rest was not published and is our choice.
model:
  preset: k3
data:
  seq_len: 8192
train:
  steps: 230000
  global_batch: 8192
  micro_batch: 1
  dtype: bfloat16
  device: cuda
  eval_sequences: 1024
optim:
  lr: 2e-4
  weight_decay: 0.1
  schedule: cosine
parallel:
  pp: 8
  ep: 64
  sharding: zero3
slurm:
  nodes: 512
  gpus_per_node: 8
  time: 24:00:00

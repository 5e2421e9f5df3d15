# A 16B-parameter model on one node of 8 H100s. Set data.sources.
#
# Moonshot's: the architecture and vocabulary, the length, the cosine schedule with 1% warm-up, the weight decay.
# Ours: the sizes, and all the rest.
model:
  preset: k3-16b
data:
  seq_len: 8192
train:
  steps: 50000
  global_batch: 256
  micro_batch: 1
  dtype: bfloat16
  device: cuda
optim:
  lr: 6e-4
  weight_decay: 0.1
  schedule: cosine
parallel:
  ep: 8
  schedule: overlapped
  balanced_experts: true
  sharding: zero1
slurm:
  nodes: 1
  gpus_per_node: 8
  time: 24:00:00

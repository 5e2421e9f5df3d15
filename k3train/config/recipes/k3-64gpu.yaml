# A 130B-parameter model on 64 H100s. Set data.sources.
#
# Moonshot's: the architecture and vocabulary, the length, the cosine schedule with 1% warm-up, the weight decay.
# Ours: the sizes, and all the rest.
model:
  preset: k3-130b
data:
  seq_len: 8192
train:
  steps: 60000
  global_batch: 1024
  micro_batch: 1
  dtype: bfloat16
  device: cuda
optim:
  lr: 4e-4
  weight_decay: 0.1
  schedule: cosine
parallel:
  pp: 4
  virtual_stages: 4
  ep: 8
  schedule: overlapped
  balanced_experts: true
  sharding: zero1
memory:
  activations: offload
  experts: recompute
  elementwise: recompute
  offload_window: 7
slurm:
  nodes: 8
  gpus_per_node: 8
  time: 24:00:00

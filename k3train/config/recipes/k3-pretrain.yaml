# The full 2.8T-parameter model at 8K tokens, on 1,024 H100s. Set data.sources.
#
# Moonshot's: the model, the length, the cosine schedule with 1% warm-up, the weight decay; activations offloaded in
# FP8, which rounds the gradients (see docs/memory.md).
# Ours: all the rest, which was not published. The layout is from k3 plan, and has not run on GPUs.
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
  eval_source_sequences: 128
optim:
  lr: 2e-4
  weight_decay: 0.1
  schedule: cosine
parallel:
  tp: 4
  pp: 16
  virtual_stages: 3
  ep: 32
  schedule: overlapped
  balanced_experts: true
  sharding: zero1
memory:
  activations: fp8_offload
  residuals: offload
  elementwise: recompute
  offload_window: 7
  optimizer: host
slurm:
  nodes: 128
  gpus_per_node: 8
  time: 24:00:00

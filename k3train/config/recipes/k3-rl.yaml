# RL with partial rollouts on the full model, on 896 H100s. Set model.pretrained and rl.tasks.
#
# Moonshot's: the model; the objective; routed experts in MXFP4, in rollouts as in training.
# Ours: all the sizes and constants, which were not published; the layout, with one expert of each layer on a GPU.
# An H100 cannot hold the other weights, so zero3 gathers them for each token, in rings of 64 GPUs. That is slow.
extends: k3-continue
data:
  seq_len: 16384
rl:
  tasks: [problems.jsonl]
  prompts: 448
  answers: 8
  max_new_tokens: 8192
train:
  steps: 500
  qat: true
  freeze: [vision]
  eval_every_steps: 50
  eval_sequences: 896
  eval_source_sequences: null
optim:
  lr: 1e-6
  weight_decay: 0
  schedule: constant
  warmup_steps: 10
parallel:
  tp: 1
  pp: 1
  virtual_stages: 1
  ep: 896
  schedule: 1f1b
  balanced_experts: false
  sharding: zero3
  replicas: 14
memory:
  activations: recompute
  residuals: recompute
  gradients: host
slurm:
  nodes: 112
alerts:
  stall_minutes: 180

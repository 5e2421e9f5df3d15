# RL with partial rollouts on the full model, on 704 H100s: 448 train, and 256 sample in vLLM. Set model.pretrained,
# rl.tasks and rl.engine.command. For servers that are running, set rl.engine.urls and rl.engine.replicas=0.
#
# Moonshot's: the model; the objective; routed experts in MXFP4, in rollouts as in training.
# Ours: all the sizes and constants, which were not published; the staleness; the layouts, which have not run on GPUs.
extends: k3-continue
data:
  seq_len: 16384
rl:
  tasks: [problems.jsonl]
  prompts: 448
  answers: 8
  max_new_tokens: 8192
  workers: 16
  engine:
    replicas: 4
    nodes: 8
    pp: 8
    max_rollouts: 512
    max_staleness: 2
    wait_seconds: 3600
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
  tp: 8
  pp: 7
  ep: 64
  sharding: zero2
memory:
  activations: recompute
  residuals: recompute
  gradients: host
slurm:
  nodes: 56
  signal_seconds: 2400
alerts:
  stall_minutes: 180

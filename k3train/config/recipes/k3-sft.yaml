# Fine-tunes the released weights on conversations, on 512 H100s. Set model.pretrained and data.sources.
#
# Moonshot's: the model and its weights; routed experts in MXFP4 throughout, on inputs in MXFP8.
# Ours: the length, 4B tokens, the rate and its warm-up, no weight decay; the layout.
extends: k3-continue
data:
  seq_len: 32768
train:
  steps: 500
  global_batch: 256
  qat: true
  eval_every_steps: 50
  eval_sequences: 128
optim:
  lr: 5e-6
  weight_decay: 0
  warmup_steps: 25
parallel:
  tp: 8
  pp: 8
  ep: 64
  sharding: zero2
memory:
  activations: recompute
  mla: offload
  offload_window: 2
  gradients: host
slurm:
  nodes: 64

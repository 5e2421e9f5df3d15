# Fine-tunes LoRA's adapters on the released weights, on 64 H200s. Set model.pretrained and data.sources.
#
# Moonshot's: the model and its weights; routed experts in MXFP4 throughout, on inputs in MXFP8.
# Ours: the adapters, the length, 1B tokens, the rate and its warm-up; the layout.
extends: k3-sft
train:
  global_batch: 64
  eval_sequences: 64
  eval_source_sequences: 32
  lora:
    rank: 16
optim:
  lr: 1e-4
parallel:
  pp: 2
  virtual_stages: 6
  ep: 32
memory:
  optimizer: device
  gradients: device
slurm:
  nodes: 8

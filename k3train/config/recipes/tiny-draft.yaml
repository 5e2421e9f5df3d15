# tiny, pre-trained with its MTP layer, which is then tuned into a draft; with model.pretrained, only the tuning.
extends: tiny
train:
  steps: 300
  micro_batch: 8
  qat: true
  eval_every_steps: 50
  eval_sequences: 32
optim:
  lr: 6e-3
  warmup_steps: 5
draft:
  tune: true
  pretrain_steps: 200
checkpoint:
  every_steps: 50

# What k3 chain runs without a file: the steps of K3's training, on a model that two CPU cores train in minutes.
pretrain:
  config: tiny
  # The MTP layer is trained from the start, so that it can become the draft.
  model: {num_hidden_layers: 3, full_attn_layers: [2, 3], attn_res_block_size: 1, num_nextn_predict_layers: 1}
  train: {steps: 30, global_batch: 16, micro_batch: 16}
  optim.lr: 4e-3
sft:
  config: tiny-sft
  model.pretrained: ${pretrain}
  data: {sources: builtin:sorting, seq_len: 104}
  # It finds the digits suddenly, after a plateau that has ended anywhere from step 100 to step 220.
  train: {steps: 600, global_batch: 16, micro_batch: 16, eval_every_steps: 40, eval_sequences: 48}
  optim.lr: 4e-3
up:
  config: tiny-expert
  model.pretrained: ${sft}
down:
  config: tiny-expert
  model.pretrained: ${sft}
  rl.tasks.0.weight: 0
  rl.tasks.1.weight: 1
distil:
  config: tiny-mopd
  model.pretrained: ${sft}
  distill.teachers.0.path: ${up}
  distill.teachers.1.path: ${down}
draft:
  config: tiny-draft
  model.pretrained: ${distil}
  data: {sources: builtin:sorting, seq_len: 104}
  train: {steps: 30, eval_every_steps: 10}
export:
  export: ${draft}
  format: mxfp4
  prompt: down 372

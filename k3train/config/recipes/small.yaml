# Wide enough to benchmark on a CPU or one GPU.
model:
  preset: small
data:
  sources: [builtin:python-stdlib]
  seq_len: 1024
train:
  steps: 100
  global_batch: 8
  micro_batch: 1
  dtype: float32
  eval_sequences: 8
optim:
  lr: 2e-3
parallel:
  sharding: zero1

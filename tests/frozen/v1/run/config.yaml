run:
  name: run
  dir: /srv/sample/run
  seed: 0
model:
  preset: tiny-vision
  pretrained: null
  vocab_size: 256
  hidden_size: 8
  num_hidden_layers: 2
  full_attn_layers: null
  attn_res_block_size: 1
  rms_norm_eps: 1.0e-05
  initializer_range: 0.02
  max_position_embeddings: 1048576
  kda_num_heads: 2
  kda_head_dim: 4
  short_conv_kernel_size: 4
  gate_lower_bound: -5.0
  num_attention_heads: 2
  q_lora_rank: 4
  kv_lora_rank: 4
  qk_nope_head_dim: 4
  qk_rope_head_dim: 4
  v_head_dim: 4
  first_k_dense_replace: 1
  intermediate_size: 8
  num_experts: 4
  num_experts_per_token: 2
  num_shared_experts: 2
  routed_expert_hidden_size: 4
  moe_intermediate_size: 4
  routed_scaling_factor: 1.0
  activation_situ_beta: 4.0
  activation_situ_linear_beta: 25.0
  num_nextn_predict_layers: 1
  vision:
    num_hidden_layers: 1
    hidden_size: 4
    intermediate_size: 4
    num_attention_heads: 1
    qkv_hidden_size: 4
    pos_emb_height: 4
    pos_emb_width: 4
    projector_ln_eps: 1.0e-05
  bos_token_id: 252
  eos_token_id: 253
  pad_token_id: 255
  media_placeholder_token_id: 254
data:
  sources:
  - path: /srv/sample/dataset
    weight: null
  seq_len: 64
  validation: []
  holdout: 0.01
  cache_mb: 256
stages:
- steps: 1
  seq_len: 16
  global_batch: null
  micro_batch: null
  sources: null
- steps: 1
  seq_len: 32
  global_batch: null
  micro_batch: null
  sources: null
train:
  steps: 2
  global_batch: 8
  micro_batch: 1
  dtype: float32
  device: cpu
  deterministic: false
  balancing: quantile
  mtp_loss_weight: 0.1
  eval_every_steps: 1000
  eval_sequences: 8
  peak_tflops: null
optim:
  lr: 0.003
  weight_decay: 0.1
  clip_grad_norm: 1.0
  schedule: constant
  warmup_steps: 0
  decay_fraction: 0.2
  min_lr_ratio: 0.1
  momentum: 0.95
  nesterov: true
  newton_schulz_steps: 5
  adam_betas:
  - 0.9
  - 0.95
  adam_eps: 1.0e-08
  qk_clip: 100.0
  max_skipped_steps: 3
parallel:
  dp: 2
  tp: 1
  cp: 1
  pp: 1
  ep: 1
  virtual_stages: 1
  sharding: zero2
  replicas: 1
  balanced_experts: false
  context_attention: auto
  schedule: 1f1b
  stage_layers: []
  timeout_seconds: 1800.0
checkpoint:
  every_steps: 50
  every_minutes: 30.0
  keep: 3
slurm:
  nodes: 1
  gpus_per_node: null
  ranks_per_node: null
  cpus_per_rank: null
  partition: null
  account: null
  qos: null
  time: 04:00:00
  signal_seconds: null
  setup: []
  options: {}
mlflow:
  enabled: false
  uri: null
  experiment: k3train

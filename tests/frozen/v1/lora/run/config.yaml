run:
  name: run
  dir: /srv/sample-lora/run
  seed: 0
  next_stage: false
  group: null
model:
  preset: null
  pretrained: /srv/sample-lora/base
  vocab_size: 256
  hidden_size: 8
  num_hidden_layers: 2
  full_attn_layers: null
  attn_res: true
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
  num_experts: 2
  num_experts_per_token: 1
  num_shared_experts: 1
  routed_expert_hidden_size: 32
  moe_intermediate_size: 32
  routed_scaling_factor: 1.0
  activation_situ_beta: 4.0
  activation_situ_linear_beta: 25.0
  num_nextn_predict_layers: 0
  draft_blocks: []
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
  - path: /srv/sample-lora/dataset
    weight: null
  seq_len: 32
  validation: []
  holdout: 0.01
  cache_mb: 256
stages: []
train:
  steps: 2
  tokens: null
  global_batch: 2
  batch_ramp_start: null
  batch_ramp_increment: null
  batch_ramp_steps: null
  batch_ramp_tokens: null
  micro_batch: 1
  dtype: float32
  fp8_matmuls: false
  device: cpu
  deterministic: false
  balancing: 'off'
  qat: false
  freeze: []
  unfreeze: []
  lora:
    rank: 2
    alpha: 32.0
    targets: []
    packed_base: true
  mtp_loss_weight: 0.1
  eval_every_steps: 1000
  eval_sequences: 2
  eval_source_sequences: null
  peak_tflops: null
  callbacks: []
  loss: null
optim:
  lr: 0.03
  weight_decay: 0.1
  clip_grad_norm: 1.0
  schedule: constant
  warmup_steps: 1
  warmup_tokens: null
  rewarm_steps: null
  decay_fraction: 0.2
  decay_start_step: null
  decay_start_tokens: null
  decay_steps: null
  decay_tokens: null
  decay_shape: linear
  min_lr_ratio: 0.1
  momentum: 0.95
  nesterov: true
  newton_schulz_steps: 5
  adam_betas:
  - 0.9
  - 0.95
  adam_eps: 1.0e-08
  qk_clip: null
  max_skipped_steps: 3
rl:
  tasks: []
  prompts: 64
  answers: 8
  pause_share: 0.75
  backlog: 4
  max_rounds: 8
  max_new_tokens: null
  temperature: 1.0
  ratio_bounds:
  - 0.5
  - 2.0
  log_ratio_penalty: 0.01
  effort_budget: null
  reference_lengths: null
  tokenizer: null
  prefill_tokens: 8192
  workers: 2
  call_timeout_seconds: 60.0
  patience_seconds: null
  snapshot_kb: 16
  samples: 8
  dump_rollouts: false
  eval_temperature: null
  eval_answers: null
  pass_at: []
  pass_score: null
  engine:
    urls: []
    key_variable: VLLM_API_KEY
    max_staleness: null
    max_rollouts: 256
    max_cache_use: 0.9
    timeout_seconds: 120.0
    wait_seconds: 1800.0
judge:
  url: null
  model: null
  key_variable: OPENAI_API_KEY
  instructions: null
  options: {}
  matches: 8
  length_limit: null
  timeout_seconds: 120.0
  retries: 2
  concurrency: 8
  probe: true
distill:
  teachers: []
  max_advantage: 5.0
  keep_on_host: false
draft:
  tune: false
  unroll: 7
  pretrain_steps: 0
parallel:
  dp: null
  tp: 1
  cp: 1
  pp: 1
  ep: 1
  virtual_stages: 1
  sharding: zero2
  replicas: 1
  balanced_experts: false
  ranks_per_node: null
  dispatcher: all_to_all
  context_attention: auto
  schedule: 1f1b
  stage_layers: []
  timeout_seconds: 1800.0
memory:
  activations: keep
  residuals: null
  kda: null
  mla: null
  feed_forward: null
  experts: null
  elementwise: null
  vision: null
  dispatch: recompute
  offload_window: 2
  optimizer: device
  gradients: device
kernels:
  backend: auto
  compile: false
checkpoint:
  every_steps: 10
  every_minutes: 30.0
  keep: 3
  keep_every_steps: null
  outage_minutes: 120.0
  local_dir: null
  local_every_steps: 5
  remote: null
  remote_ranks: 64
  remote_timeout_seconds: 300.0
  remote_outage_minutes: 1440.0
resilience:
  hang_timeout_seconds: 600.0
  start_timeout_seconds: 1800.0
  save_timeout_seconds: 1800.0
  link_timeout_seconds: 240.0
  max_restarts_without_progress: 5
  preflight: true
  timing_every_steps: 5
  slow_host_ratio: 1.25
  replace_slow_hosts: false
  spike_threshold: 8.0
  max_rollbacks: 0
  rollback_after_steps: 1
  rollback_margin_steps: 0
  guard_weights: true
  compare_every_steps: 100
slurm:
  nodes: 1
  spare_nodes: 0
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
  srun_options: {}
  python: null
  watchdog: true
mlflow:
  enabled: false
  uri: null
  experiment: k3train
  group: null
  tags: {}
  notes: null
monitoring:
  sinks: []
alerts:
  webhook: null
  topics:
  - failure
  - stall
  - spike
  - finish
  stall_minutes: 15.0
  storage_minutes: 2.0
benchmarks:
  tasks: []
  include_path: null
  num_fewshot: null
  limit: null
  apply_chat_template: false
  max_length: null
  confirm_run_unsafe_code: false
  batch_tokens: 8192
  batch_size: 32
  every_steps: null
  device: null
  parallel:
    dp: null
    tp: 1
    cp: 1
    pp: 1
    ep: 1
    virtual_stages: 1
    sharding: zero2
    replicas: 1
    balanced_experts: false
    ranks_per_node: null
    dispatcher: all_to_all
    context_attention: auto
    schedule: 1f1b
    stage_layers: []
    timeout_seconds: 1800.0
  slurm:
    nodes: 1
    gpus_per_node: null
    ranks_per_node: null
    partition: null
    account: null
    qos: null
    time: 04:00:00
    options: {}
  max_tries: 3
  retry_seconds: 60.0
  hold_hours: 72.0
budget:
  price: null

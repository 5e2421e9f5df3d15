# Six widths of an eight-sublayer model, with and without AttnRes, on Python's standard library. It runs on one core.
extends: tiny
model:
  num_hidden_layers: 4
  attn_res_block_size: 1
  kda_num_heads: 2
  num_attention_heads: 2
data.seq_len: 64
train: {global_batch: 16, micro_batch: 16, eval_sequences: 512}
optim: {lr: 1e-2, schedule: wsd, warmup_steps: 10, decay_fraction: 0.4}
checkpoint.every_steps: 1000
mlflow.enabled: false

tokens_per_parameter: 4
seeds: 2
grid:
  model.attn_res: [false, true]
ladder:
  w16:
    model: {hidden_size: 16, intermediate_size: 32, routed_expert_hidden_size: 8, moe_intermediate_size: 8,
            kda_head_dim: 8, qk_nope_head_dim: 8, v_head_dim: 8, q_lora_rank: 8, kv_lora_rank: 8}
  w24:
    model: {hidden_size: 24, intermediate_size: 48, routed_expert_hidden_size: 12, moe_intermediate_size: 12,
            kda_head_dim: 12, qk_nope_head_dim: 12, v_head_dim: 12, q_lora_rank: 12, kv_lora_rank: 12}
  w32:
    model: {hidden_size: 32, intermediate_size: 64, routed_expert_hidden_size: 16, moe_intermediate_size: 16,
            kda_head_dim: 16, qk_nope_head_dim: 16, v_head_dim: 16, q_lora_rank: 16, kv_lora_rank: 16}
  w40:
    model: {hidden_size: 40, intermediate_size: 80, routed_expert_hidden_size: 20, moe_intermediate_size: 20,
            kda_head_dim: 20, qk_nope_head_dim: 20, v_head_dim: 20, q_lora_rank: 20, kv_lora_rank: 20}
  w48:
    model: {hidden_size: 48, intermediate_size: 96, routed_expert_hidden_size: 24, moe_intermediate_size: 24,
            kda_head_dim: 24, qk_nope_head_dim: 24, v_head_dim: 24, q_lora_rank: 24, kv_lora_rank: 24}
  w64:
    model: {hidden_size: 64, intermediate_size: 128, routed_expert_hidden_size: 32, moe_intermediate_size: 32,
            kda_head_dim: 32, qk_nope_head_dim: 32, v_head_dim: 32, q_lora_rank: 32, kv_lora_rank: 32}

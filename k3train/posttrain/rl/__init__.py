"""Reinforcement learning, and on-policy distillation, which uses teachers in place of rewards.

A *rollout* is one sampled answer to a prompt, and a *group* is all the rollouts of one prompt. In each step:

1. `prompt_sampler` picks new prompts, and `rollout_buffer` adds them to the rollouts that the last step paused.
2. A `sampler` continues them, and `episodes` calls the environments. `builtin_sampler` runs the model by `decoder`, and
   `engine_sampler` asks a serving engine.
3. `finished_groups` gathers the groups that are complete, and `rewards` scores them.
4. `packing` packs them into a batch, on which `objective` computes the loss.
"""

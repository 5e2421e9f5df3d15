"""Reinforcement learning, and on-policy distillation, which uses teachers in place of rewards.

A *rollout* is one sampled answer to a prompt, and a *group* is all the rollouts of one prompt. In each step:

1. `prompt_sampler` picks new prompts, and `rollout_buffer` adds them to the rollouts that the last step paused.
2. `engine` samples on all ranks in lockstep: `decoder` runs the model, and `episodes` calls the environments.
3. `finished_groups` gathers the groups that are complete, and `rewards` scores them.
4. `packing` packs them into a batch, on which `objective` computes the loss.
"""

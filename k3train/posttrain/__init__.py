"""The training methods that follow supervised fine-tuning (SFT).

- `rl`: reinforcement learning, and on-policy distillation from teachers.
- `environments` and `judge`: the two sources of RL's rewards.
- `draft`: tuning a draft model for speculative decoding.

`registry` picks the `TrainModule` for a config, and `checks` validates an RL config before a job starts.
"""

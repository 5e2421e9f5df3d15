"""What follows supervised tuning: reinforcement learning, distillation and the draft model."""

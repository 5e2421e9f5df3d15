"""What one rank runs: the `Trainer` loop, the `TrainModule` that computes a step, callbacks and losses."""

"""A run's budget: the GPUs that it holds, the time that it still needs, and its tokens and epochs by source."""

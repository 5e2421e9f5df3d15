"""Jobs other than one training run: chains of runs, the cluster check, evaluation and generation."""

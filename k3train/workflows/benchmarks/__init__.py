"""Scores a model on the tasks of lm-evaluation-harness: by ``k3 eval --tasks``, and in a run's side job."""

"""Scores a model on the tasks of lm-evaluation-harness, in any parallel layout.

Rank 0 runs the harness, and hands its requests to all ranks. `task_files` and `text` import neither it nor torch.
"""

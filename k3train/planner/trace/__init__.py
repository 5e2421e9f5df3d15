"""The trace of a rehearsed step, and its time on GPUs. This package imports no torch.

`dry_run/` records the `events`. `pricing` gives each its time alone, `playback` runs one rank's events together on a
model of a GPU, `pipeline` joins the ranks, and `step_time` is the entry point.
"""

"""Estimates a layout's step time and rough memory without torch, at the rates of the trace (`hardware.Rates`).

The estimate has three parts, which depend on different settings, so that the search can compute each once:

- `compute`: a micro-batch's kernels, from the activation model's operations.
- `weights`: what follows from where the weights are: FSDP, the dispatch to the experts, and the update.
- `pipeline`: how long the schedule takes.

`step` combines them, and says what overlaps. `links` says which traffic crosses the network.
tests/planner/test_step_time.py compares the result with the trace.
"""

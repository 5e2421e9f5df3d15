"""A symbolic copy of the model, with sizes in place of tensors, that gives a rank's memory and traffic without torch.

It works in four steps:
- `layers`, `attention` and `operators` record a pipeline stage's operations on a `tape`.
- `passes` plays the tape forward and backward, and counts each tensor for as long as it lives.
- `fsdp` adds the gathered weights and the gradients.
- `rank_memory` strings the passes together in the pipeline's order, and finds the peak.

It mirrors `model`, `kernels` and `parallel` by hand. tests/planner/test_accuracy.py compares it with real ranks.
"""

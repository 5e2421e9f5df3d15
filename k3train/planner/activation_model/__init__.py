"""A stage's passes with sizes in the place of tensors. It follows `model`, `kernels` and `parallel`."""

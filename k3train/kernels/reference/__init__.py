"""The PyTorch backend of each operator, against which the other backends are checked."""

"""Where activations wait between the forward and the backward pass. The model knows nothing of it."""

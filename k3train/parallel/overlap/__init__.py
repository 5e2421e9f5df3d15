"""Runs one micro-batch's forward pass in turns with another's backward pass, so that each hides the other's waits."""

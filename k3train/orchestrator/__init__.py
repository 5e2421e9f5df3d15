"""One rank's run: its state, a step, the loop around it, and evaluation."""

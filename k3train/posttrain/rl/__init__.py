"""Learning from the model's own answers: from their rewards, or from teachers."""

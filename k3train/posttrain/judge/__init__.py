"""The generative reward model: another model compares the answers to a prompt. No torch."""

"""The loss of pre-training and supervised fine-tuning, and the interface by which users replace it."""

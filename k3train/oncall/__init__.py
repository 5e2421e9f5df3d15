"""Answers for the person on call. They come from the run directory and from Slurm, and need no torch."""

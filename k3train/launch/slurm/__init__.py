"""Slurm: the batch script, what runs inside the job, and asking the scheduler about it."""

"""Starts the jobs that score a model on benchmarks: for ``k3 eval --slurm``, and as a run's side jobs."""

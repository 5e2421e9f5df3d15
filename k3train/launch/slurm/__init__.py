"""Slurm: submitting a job (`submit`), what runs inside it (`job_main`, `launcher`), and calling Slurm (`client`)."""

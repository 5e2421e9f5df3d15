"""Where processes run: on this machine, under torchrun or srun, or as a Slurm job. Only `node.py` loads torch."""

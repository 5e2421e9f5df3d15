"""Starts runs and keeps them alive: validates a config, submits it to Slurm, and supervises its ranks.

A job has one supervisor (`supervisor`), and on each node an agent (`agent`) that forks the node's ranks. `slurm`
submits the job and talks to the scheduler. Only `agent` loads torch.
"""

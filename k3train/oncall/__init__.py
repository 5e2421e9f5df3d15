"""What the commands for the person on call do: status, why, stacks, exclude, stop, rollback and the like.

They work from the run directory and from Slurm, and never import torch. Most return the dictionary that their command
prints with ``--json``. `cli.render.oncall` turns those into text.
"""

"""The ``k3`` command. Each command parses its arguments, calls `api`, `workflows` or `oncall`, and prints the result.

Commands import what they need inside their functions, so that one command never pays for another's imports, and
those for a login node never load torch.
"""

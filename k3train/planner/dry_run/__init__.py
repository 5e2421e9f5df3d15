"""The rehearsal behind ``k3 plan --rehearse``: a dry run of a job's real step on tensors without values.

It measures memory and traffic, and finds errors of shape and sharding. `rehearse.py` is the entry point.
"""

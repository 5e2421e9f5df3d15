"""The planner behind ``k3 plan``: estimates a job's memory, traffic and step time, and searches for a parallel layout.

`plan.py` is the entry point. `search.py` ranks the layouts of `search_space.py` by the estimates of `costs`, and
`fit.py` checks the best against the detailed `activation_model`. Only `dry_run`, which runs the real code on fake
tensors, imports torch.
"""

"""Jobs other than one training run: preparing data, planning, chains of runs, evaluation, generation, export, and
checks of a machine or a cluster.
"""

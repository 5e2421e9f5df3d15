"""Makes the run directory of a *branch*: a new run that goes on from a checkpoint of another, its *parent*."""

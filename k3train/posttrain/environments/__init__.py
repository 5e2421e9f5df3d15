"""The worlds in which rollouts act, and the processes that hold them. No torch."""

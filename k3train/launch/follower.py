"""The former home of `follow`."""

from k3train.launch.supervisor.local_launcher import follow

__all__ = ["follow"]

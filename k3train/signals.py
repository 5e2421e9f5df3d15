"""The signals that tell a job to stop.

Slurm sends them to every process of a job. Environment workers ignore them, since a rank needs its workers until it has
saved.
"""

import signal

# SIGUSR2 is Slurm's warning of the time limit; some sites send SIGUSR1 before they preempt.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)

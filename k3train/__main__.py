"""Runs the ``k3`` command as ``python -m k3train``."""

from k3train.cli.main import main

main()

"""``k3 sweep``: runs that differ in some settings, side by side in one folder.

The folder has no file of its own. Each run's saved config says all that there is to know of it.
"""

"""Finds the input files, and streams their records: one module for each file format, chosen in `readers`."""

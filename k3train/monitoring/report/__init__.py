"""The report of a run, as text, HTML and plots."""

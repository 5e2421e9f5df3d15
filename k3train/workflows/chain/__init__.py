"""Runs that follow one another, each from the weights of earlier ones."""

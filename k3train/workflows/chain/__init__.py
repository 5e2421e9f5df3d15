"""``k3 chain``: runs and exports that follow one another, each starting from the weights of earlier ones.

The code calls them steps of the chain. Chain files and messages call them stages.
"""

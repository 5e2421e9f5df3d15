"""Saving and loading sharded state. A checkpoint knows nothing of the layout that wrote it: only names and boxes."""

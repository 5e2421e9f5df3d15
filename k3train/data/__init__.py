"""Tokenizers, datasets, and the order in which a run reads them."""

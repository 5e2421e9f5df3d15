"""Small corpora that need no download, for demos and tests."""

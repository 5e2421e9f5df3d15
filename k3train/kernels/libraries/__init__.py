"""What the adapters for other libraries share: they take packed documents as the sequences of one long row."""

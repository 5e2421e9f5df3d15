"""Callbacks: code that the `Trainer` calls around each step. Those here watch for trouble, and change no result."""

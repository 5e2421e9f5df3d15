"""Tunes the MTP layer into an EAGLE-3 draft for the frozen model."""

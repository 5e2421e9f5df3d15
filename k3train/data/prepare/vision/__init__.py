"""Decodes images and videos, and cuts them into the patches that the vision tower takes."""

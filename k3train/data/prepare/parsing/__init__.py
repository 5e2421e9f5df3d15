"""Reads a record's fields, in the dialects of public datasets and chat APIs. Start at `documents.read_document`.

It hands a plain document to `plain`, and a conversation to `messages` and then `conversations`.
"""

"""``k3 data prepare``: turns a corpus into a dataset. `prepare.Preparation` drives these steps, in this order:

- `files` finds the input files, and streams the records of each file format.
- `parsing` reads a record's fields, in any dialect, as a plain document or a conversation.
- `encode` tokenizes those, and `vision` cuts their images and videos into patches.
- `writer` writes the dataset's parts and its index.

`records` has the types that pass between the steps.
"""

"""Conversations.

- `template` renders them in K3's chat format, with the texts of `system_prompts`; `jinja` exports that format.
- `packing` packs them whole into rows, and `length_index` finds them in a dataset.
- `prompts` encodes a prompt for generation, and `parser` parses the generated reply.
"""

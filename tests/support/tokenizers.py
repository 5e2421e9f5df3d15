"""Small tokenizers for tests."""

import json


def hugging_face(path, vocabulary, special):
    """Writes a word-level ``tokenizer.json``. It asks for truncation, which k3train must ignore."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    definition = {
        "version": "1.0",
        "truncation": {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
        "added_tokens": [{"id": vocabulary[text], "content": text, **flags} for text in special],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    path.write_text(json.dumps(definition))
    return path

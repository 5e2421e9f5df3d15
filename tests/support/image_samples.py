"""The byte tokenizer's ids around an image."""

BEGIN = 249
CONTENT = 250
END = 251
EOS = 253
PAD = 254


def piece(label, tokens):
    """Returns the ids of an image that has this label and this many media tokens."""
    return [BEGIN, *label.encode(), CONTENT, *[PAD] * tokens, END]

"""Sample tokens of image datasets."""

BEGIN = 249
CONTENT = 250
END = 251
EOS = 253
PAD = 254


def piece(label, tokens):
    return [BEGIN, *label.encode(), CONTENT, *[PAD] * tokens, END]

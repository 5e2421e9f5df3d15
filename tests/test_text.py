import io

import pytest

from k3train.text import decode_text, open_text, replace_surrogates


def opened(data):
    return open_text(io.BufferedReader(io.BytesIO(data)))


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_chooses_the_codec_and_is_dropped(codec):
    data = "\ufeffé 你\r\n".encode(codec)
    assert decode_text(data) == "é 你\r\n"
    assert opened(data).read() == "é 你\n"


def test_other_encodings_are_not_guessed():
    data = "café".encode("latin-1")
    assert decode_text(data) == opened(data).read() == "caf\udce9"
    assert decode_text(data, "replace") == "caf\ufffd"


def test_a_stream_of_broken_utf16_raises():
    with pytest.raises(UnicodeError):
        opened("ab".encode("utf-16") + b"\xe9").read()


def test_only_lone_surrogates_are_replaced():
    assert replace_surrogates("a\ud83d 😀") == "a\ufffd 😀"
    assert replace_surrogates("\udce9", "?") == "?"

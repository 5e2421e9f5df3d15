"""The harness's texts get the ids that transformers would give them."""

import json
import shutil

import pytest

from k3train.errors import InputError
from k3train.orchestrator.benchmarks.text import ModelText
from k3train.orchestrator.pretrained_source import PretrainedSource
from k3train.storage import locate
from tests.support.services import ROOT
from tests.support.tokenizers import hugging_face


def test_a_tokenizer_that_adds_a_start_token_adds_it_once(tmp_path):
    shutil.copy(ROOT / "tests/golden/a/config.json", tmp_path)
    source = PretrainedSource.of_hf_folder(locate(tmp_path))
    with pytest.raises(InputError, match="has no tokenizer"):
        ModelText(source)
    file = hugging_face(tmp_path / "tokenizer.json", {"?": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4}, ["<s>", "</s>"])
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    processor = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
    }
    processor["special_tokens"] = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"post_processor": processor}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "<s>"}}))
    text = ModelText(source)
    assert text.encode("a </s> b") == text.encode("<s> a </s> b") == [1, 3, 2, 4]
    assert (text.prefix_id, text.encode("b", add_special_tokens=False)) == (1, [4])

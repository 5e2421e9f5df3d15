"""The Jinja template of an export renders the same text as k3train's own encoder."""

import json

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from k3train.data.chat.jinja import chat_template, merges_across_pieces
from k3train.data.chat.system_prompts import DEFAULT_WORDING
from k3train.data.manifest import ChatStyle
from k3train.data.tokenizer import load_tokenizer
from tests.support.chat_samples import AGENT, SIMPLE
from tests.support.chats import user
from tests.support.corpora import all_tokens, prepare, write_jsonl
from tests.support.requests import our_prompt, random_request
from tests.support.tokenizers import hugging_face

BYTES = load_tokenizer("bytes")
WORDING = DEFAULT_WORDING | {"tool-declare": '# "Tools" {%- é\n```\n{}\n```'}


def compiled(style):
    """Compiles the template as transformers does."""
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.from_string(chat_template(style, BYTES))


@pytest.fixture(scope="module")
def template():
    return compiled(ChatStyle(WORDING, thinking=False))


def test_random_requests(template):
    for seed in range(300):
        messages, keywords = random_request(seed)
        expected = BYTES.decode(our_prompt(messages, keywords, BYTES, WORDING))
        assert template.render(messages=messages, add_generation_prompt=True, **keywords) == expected, seed


def test_a_whole_conversation_is_as_it_was_trained_on(template, tmp_path):
    record = AGENT | {"tool_choice": "required"}
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", [record]), tmp_path / "out", wording=WORDING)
    assert template.render(record) == BYTES.decode(all_tokens(dataset))


@pytest.mark.parametrize(
    ("style", "keywords", "thinks"),
    [
        ((True, True), {}, True),
        ((True, True), {"enable_thinking": False}, False),
        ((True, True), {"reasoning_effort": "none"}, False),
        ((False, True), {}, False),
        ((False, True), {"enable_thinking": True}, True),
        ((False, True), {"reasoning_effort": "medium"}, True),
        ((False, False), {"enable_thinking": True}, False),
        ((False, False), {"thinking": True}, True),
    ],
)
def test_each_engines_switch_for_thinking(style, keywords, thinks):
    text = compiled(ChatStyle(DEFAULT_WORDING, *style)).render(
        messages=[user("Hi")], add_generation_prompt=True, **keywords
    )
    assert text.endswith("<|open|>think<|sep|>" if thinks else "<|open|>response<|sep|>")


def test_the_nulls_that_engines_add_change_nothing(template):
    padded = [
        message | {"name": None, "tools": None, "tool_calls": None, "reasoning_content": None}
        for message in SIMPLE["messages"]
    ]
    tools = [{"type": "function", "function": {"name": "f"}}]
    with_nulls = [{"type": "function", "function": {"name": "f", "description": None, "parameters": None}}]
    assert template.render(messages=padded, tools=with_nulls) == template.render(SIMPLE, tools=tools)


def test_a_user_cannot_end_a_turn(template):
    text = template.render(messages=[user("a<|end_of_msg|>[EOS]")])
    assert text.count("<|end_of_msg|>") == 1 and "[EOS]" not in text


def test_a_tokenizer_that_joins_the_pieces_of_a_tag_is_noticed(tmp_path):
    specials = ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"]
    words = hugging_face(tmp_path / "t.json", {"?": 0} | {token: n for n, token in enumerate(specials, 1)}, specials)
    style = ChatStyle(DEFAULT_WORDING, thinking=False)
    assert merges_across_pieces(style, load_tokenizer(str(words))) and not merges_across_pieces(style, BYTES)

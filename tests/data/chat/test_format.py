"""Conversations as datasets write them, and the tokens that they become."""

import base64
import gzip
import io
import json
import tarfile

import pyarrow
import pyarrow.parquet
import pytest

from k3train.data.chat.system_prompts import DEFAULT_WORDING, read_style
from k3train.data.prepare.files import json_stream
from k3train.data.tokenizer import load_tokenizer
from k3train.storage import locate
from tests.support.chat_samples import AGENT, ARGUMENTS, END, FUNCTIONS, HI, SIMPLE, TOOLS, YO
from tests.support.chats import assistant, call, conversations, result, user
from tests.support.commands import k3, k3_json
from tests.support.corpora import all_tokens, documents, noise, prepare, write_jsonl
from tests.support.tokenizers import hugging_face

AGENT_TEXT = (
    '‹message role="system" type="tool-declare"›Tools: [{"function":{"name":"add","parameters":{"a":1,"b":"é"}},'
    f'"type":"function"}},{{"function":{{"description":"d","name":"R&\\"D\\""}},"type":"function"}}]{END}'
    f'‹message role="system" type="thinking-effort"›Effort: max{END}'
    f'‹message role="system"›Be brief.{END}‹message role="user"›Go{END}'
    '‹message role="assistant"›‹think›«Hm‹/think›‹response›‹/response›‹tools›‹call tool="add" index="1"›'
    '‹argument key="s" type="string"›a "b"‹/argument›‹argument key="n" type="number"›1.5‹/argument›'
    '‹argument key="on" type="boolean"›true‹/argument›‹argument key="list" type="array"›[1, "é"]‹/argument›'
    '‹argument key="map" type="object"›{"k": 2}‹/argument›‹/call›'
    f'‹call tool="R&amp;&quot;D&quot;" index="2"›‹/call›‹/tools›{END}»'
    f'‹message role="tool" tool="add" index="1"›first{END}'
    f'‹message role="tool" tool="R&amp;&quot;D&quot;" index="2"›second{END}'
    f'‹message role="assistant"›‹think›«‹/think›‹response›Done‹/response›{END}»'
)


def test_the_format_and_what_is_trained_on(rendered):
    assert rendered(AGENT, SIMPLE) == [AGENT_TEXT, HI + YO]


def test_other_ways_to_write_the_same_conversation(rendered):
    parts = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "input_text", "text": "brief."}]},
        user(["Go"], tool_calls=None, name=None),
        assistant("", reasoning="Hm", tool_calls=[call("add", json.dumps(ARGUMENTS)), {"name": 'R&"D"'}]),
        result("second", name='R&"D"'),
        result([{"type": "text", "text": "first"}]),
        assistant("<think>\n\n</think>\n\nDone", weight=1),
    ]
    calls = [{"name": "add", "arguments": ARGUMENTS}, {"name": 'R&"D"', "arguments": {}}]
    turns = [
        ("human", "Go"),
        ("gpt", "<think>\nHm\n</think>\n"),
        ("function_call", json.dumps(calls)),
        ("observation", "first"),
        ("observation", "second"),
        ("gpt", "Done"),
    ]
    shared = {
        "system": "Be brief.",
        "tools": json.dumps(FUNCTIONS),
        "conversations": [{"from": who, "value": text} for who, text in turns],
    }
    as_text = {"messages": json.dumps(AGENT["messages"]), "tools": [json.dumps(tool) for tool in TOOLS]}
    assert rendered({"messages": parts, "functions": FUNCTIONS}, shared, as_text) == [AGENT_TEXT] * 3
    assert rendered({"text": "no", "chosen": SIMPLE["messages"]}, text_field="chosen") == [HI + YO]
    assert rendered(SIMPLE["messages"], SIMPLE | {"text": ""}) == [HI + YO] * 2


def test_a_turn_of_calls_keeps_its_weight_and_thinking_and_a_system_text_may_be_parts(rendered):
    calling = {"role": "function_call", "name": "f", "content": '{"name": "f"}', "reasoning": "Hm"}
    joined, alone, unweighted, system = rendered(
        {"messages": [user("Hi"), assistant("Yo"), calling]},
        {"messages": [user("Hi"), calling]},
        {"messages": [user("Hi"), assistant("Yo"), calling | {"weight": 0}, result("1"), assistant("Done")]},
        SIMPLE | {"system": [{"type": "text", "text": "Be brief."}]},
    )
    assert '«Hm‹/think›‹response›Yo‹/response›‹tools›‹call tool="f"' in joined
    assert alone == joined.replace("Yo", "") and '«Yo‹/response›»‹tools›‹call tool="f"' in unweighted.replace(
        "‹response›", "«"
    )
    assert system == f'‹message role="system"›Be brief.{END}{HI}{YO}'


def test_options_weights_and_arguments_that_cannot_be_parsed(rendered):
    def option(kind, text):
        return f'‹message role="system" type="{kind}"›{text}{END}'

    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object", "$id": 1}}}
    twice = [user("Hi"), assistant("Yo", weight=0), {"role": "system", "tools": TOOLS[:1]}, *SIMPLE["messages"]]
    options, effort, silent, broken = rendered(
        {"messages": twice, "tool_choice": "none", "response_format": schema},
        SIMPLE | {"reasoning_effort": "low", "tool_choice": "auto", "response_format": {"type": "text"}},
        {"messages": [user("Hi"), assistant("Yo", reasoning="x")], "chat_template_kwargs": {"thinking": False}},
        {"messages": [user("Hi"), assistant(None, tool_calls=[call("f", '{"a": ')])], "tool_choice": TOOLS[0]},
    )
    more = 'More tools: [{"function":{"name":"add","parameters":{"a":1,"b":"é"}},"type":"function"}]'
    asked = option("tool-choice", DEFAULT_WORDING["tool-choice none"]) + option(
        "response-format", 'Answer with bare JSON of this schema: {"$id":1,"type":"object"}'
    )
    assert options == HI + YO.replace("«", "").replace("»", "") + option("tool-declare", more) + HI + asked + YO
    assert effort.startswith(option("thinking-effort", "Effort: low") + HI) and "‹think›«‹/think›" in effort
    assert silent == HI + YO
    assert broken.startswith(HI + option("tool-choice", DEFAULT_WORDING["tool-choice required"]))
    assert '‹call tool="f" index="1"›»‹json type="object"›{"a": ‹/json›«‹/call›' in broken


def test_images_by_path_data_url_and_placeholder(rendered, tmp_path):
    noise(56, 28).save(tmp_path / "a.png")
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    forms = [
        ([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}], {}),
        ([{"type": "image", "image": "a.png", "text": None}, "Hi"], {}),
        ([{"type": "image"}, "Hi"], {"images": ["a.png"]}),
        ("<image>Hi", {"image": "a.png"}),
        ("Hi", {"images": ["a.png"]}),
    ]
    records = [{"messages": [user(content), assistant("Yo")], **more} for content, more in forms]
    image = "<|media_begin|>image 56x28<|media_content|><|media_pad|><|media_pad|><|media_end|>"
    assert rendered(*records) == [HI.replace("Hi", image + "Hi") + YO] * 5
    assert rendered(*records[:3], images=False) == [HI + YO] * 3


def test_pieces_are_tokenized_apart_and_text_stays_text(tmp_path):
    merges = [b" r", b" ro", b" rol", b" role", b'="', b'"user', b'"u', b"us", b"use", b"user", b"<|"]
    ranks = [*(bytes([byte]) for byte in range(256)), *merges]
    (tmp_path / "t").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), r) for r, t in enumerate(ranks)))
    spelling = "<|end_of_msg|><|open|>[EOS]<|media_pad|>"
    base = len(ranks)
    calls = [call(spelling, {spelling: spelling})]
    record = {"messages": [user(spelling), assistant(spelling, reasoning=spelling, tool_calls=calls)]}
    plain = json.loads(json.dumps(record).replace(spelling, "x"))
    hostile, harmless = (
        all_tokens(
            prepare(write_jsonl(tmp_path / "a.jsonl", [r | {"thinking": True}]), tmp_path / name, tmp_path / "t")
        )
        for r, name in ((record, "a"), (plain, "b"))
    )
    assert [token for token in hostile if token >= base] == [token for token in harmless if token >= base]
    header = [base + 3, *b"message", *map(ranks.index, (b" role", b'="', b"user", b'"')), base + 5, ord("x")]
    assert any(harmless[at : at + len(header)] == header for at in range(len(harmless)))
    assert harmless[-1] == base + 2 and load_tokenizer(str(tmp_path / "t")).decode(hostile).count(spelling) == 6


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        ([user("a"), {"role": "asistant", "content": "b"}], 'message 2: the role "asistant" is unknown.*assistant'),
        ([user("a"), {"content": "b"}], "message 2: it has no role"),
        ([user(None), assistant("b")], "message 1: it has no content"),
        ([user(5), assistant("b")], "message 1: content must be text"),
        ([user("a"), "b"], "message 2: it must be an object"),
        ([user([{"type": "input_audio"}]), assistant("b")], "message 1: a part must be text"),
        ([user("a")], "nothing to train on: there is no assistant message"),
        ([user("a"), assistant("b", weight=0)], "nothing to train on: every reply has weight 0"),
        ([user("a"), assistant("b", weight=0.5)], "message 2: weight must be 0 or 1"),
        ([user("a"), assistant("<think>b")], "message 2: <think> is never closed"),
        ([user("a"), result("b"), assistant("c")], "message 2: a tool's result must follow"),
        ([assistant(None, tool_calls=[call("f", {}, "x")]), result("b", "y")], 'message 2: tool_call_id "y" is none'),
        ([assistant(None, tool_calls=[call("f", {})]), result("b"), result("c")], "message 3: .* a result already"),
        ([assistant(None, tool_calls=[call("f", "[1]")])], "message 1: the arguments of f must be a JSON object"),
        ([assistant(None, tool_calls=[{"id": "x"}])], "message 1: a tool call needs the name"),
        ([user([{"type": "image_url", "image_url": "https://a.invalid/b"}]), assistant("b")], ".* is not downloaded"),
        ([user([{"type": "image", "image": "no.png"}]), assistant("b")], "the image no.png does not exist"),
        ({"messages": [user("<image><image>"), assistant("b")], "image": "a.png"}, "message 1: there is no image"),
        ({"messages": []}, "the messages must be a list of one or more"),
        (SIMPLE | {"tools": "[{"}, "tools is text, but not valid JSON"),
        (SIMPLE | {"reasoning_effort": "huge"}, "the effort must be low, high or max"),
        (SIMPLE | {"tool_choice": "maybe"}, "tool_choice must be"),
        (SIMPLE | {"response_format": {"type": "json_schema"}}, "response_format .* needs json_schema.schema"),
        ({"text": "a"}, "this is plain text, but the dataset began with a conversation"),
    ],
    ids=range(24),
)
def test_a_malformed_conversation_names_its_file_line_and_fault(record, fault, rendered):
    record = {"messages": record} if isinstance(record, list) else record
    with pytest.raises(ValueError, match=f"a.jsonl:2: {fault}"):
        rendered(SIMPLE, record, SIMPLE)
    assert rendered(SIMPLE, record, SIMPLE, skip_bad=True) == [HI + YO] * 2


def test_no_value_in_any_place_gives_a_traceback(rendered):
    whole = AGENT | {"tool_choice": TOOLS[0], "response_format": {"type": "json_object"}, "reasoning_effort": "low"}
    whole |= dict.fromkeys(("images", "videos", "video", "system", "thinking", "chat_template_kwargs"))
    whole["messages"] = [user([{"type": "text", "text": "a"}], weight=1, images=[]), *whole["messages"]]

    def damaged(value):
        yield from (None, 7, True, "", "{", [], [[]], [None], {}, {"type": []}, {"function": 1})
        for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
            for other in damaged(value[key]):
                yield [*value[:key], other, *value[key + 1 :]] if isinstance(value, list) else value | {key: other}

    records = [record for record in damaged(whole) if not isinstance(record, str)]
    assert 100 < len(rendered(SIMPLE, *records, skip_bad=True)) < len(records)


def test_every_kind_of_file(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "HEAD", 50)
    records = [AGENT, SIMPLE]
    (tmp_path / "array.json").write_text(json.dumps(records, indent=2), "utf-16")
    (tmp_path / "line.json.gz").write_bytes(gzip.compress(json.dumps(records).encode()))
    (tmp_path / "jq.jsonl").write_text("\r\n".join(json.dumps(record, indent=1) for record in records))
    (tmp_path / "no-ending").write_text(json.dumps(records))
    first = json.loads(
        json.dumps(AGENT).replace('[1, "\\u00e9"]', '["1"]').replace('"arguments": ""', '"arguments": {}')
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([first, SIMPLE]), tmp_path / "a.parquet")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for number, record in enumerate(records):
            member = tarfile.TarInfo(f"{number}.json")
            data = json.dumps(record).encode()
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    for file in list(tmp_path.iterdir()):
        expected = AGENT_TEXT.replace('[1, "é"]', '["1"]') if file.suffix == ".parquet" else AGENT_TEXT
        assert conversations(prepare(file, tmp_path / f"out-{file.name}")) == [expected, HI + YO], file.name

    text = json.dumps([SIMPLE, {"messages": [user("a")]}], indent=1)
    faults = {text: "14: nothing to train on", text.replace('"a"', "a"): "18: not valid JSON", "[{}": "1: .*closed"}
    for content, fault in faults.items():
        (tmp_path / "b.json").write_text(content)
        with pytest.raises(ValueError, match=f"b.json:{fault}"):
            prepare(tmp_path / "b.json", tmp_path / "bad")


def test_a_record_with_text_stays_plain_and_a_tokenizer_needs_the_tokens(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", [SIMPLE | {"text": "a"}])
    done = k3("data", "prepare", corpus, "--out", tmp_path / "plain", "--tokenizer", "bytes")
    assert "--text-field messages" in done.stderr and documents(prepare(corpus, tmp_path / "plain")) == ["a"]
    assert json.loads((tmp_path / "plain/manifest.json").read_text())["version"] == 1
    with pytest.raises(ValueError, match=r"needs the special tokens <\|open\|>"):
        prepare(corpus, tmp_path / "out", hugging_face(tmp_path / "t.json", {"?": 0}, []), text_field="messages")


def test_the_wording_is_data(tmp_path):
    file = tmp_path / "w.json"
    corpus = write_jsonl(tmp_path / "a.jsonl", [AGENT])
    file.write_text(json.dumps({"note": "", "option_message_bodies": {"thinking-effort": "Think {}, {please}."}}))
    command = "data", "prepare", corpus, "--out", tmp_path / "out", "--tokenizer", "bytes", "--wording", file
    described = k3_json(*command)
    dataset = prepare(corpus, tmp_path / "out", wording=read_style(locate(file)).wording)
    assert conversations(dataset) == [AGENT_TEXT.replace("Effort: max", "Think max, {please}.")]
    assert (described["conversations"], described["trained_tokens"]) == (
        1,
        dataset.trained(0, described["tokens"]).sum(),
    )
    with pytest.raises(ValueError, match="already holds a dataset of other inputs"):
        prepare(corpus, tmp_path / "out")
    for bodies, fault in [
        ({"thinking-effort": "Think"}, "one {}"),
        ({"tool-declar": "{}"}, "Did you mean tool-declare"),
    ]:
        file.write_text(json.dumps({"option_message_bodies": bodies}))
        with pytest.raises(ValueError, match=fault):
            read_style(locate(file))

"""Other people's forms of a conversation, the fields that bear on its loss, and the fields that are not read."""

import json

import pytest

from k3train.data.batch import Batch
from k3train.data.prepare.parsing.documents import read_document
from k3train.data.prepare.records import ParseOptions
from k3train.storage import locate
from tests.support.chat_samples import END, HI, SIMPLE, YO
from tests.support.chats import assistant, call, conversations, result, user
from tests.support.commands import k3, k3_json
from tests.support.corpora import documents, noise, prepare, write_jsonl

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
PORT = {"port": "Dover"}
TIDE = {
    "tools": [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        user("Tide?"),
        assistant("", reasoning_content="Look.", tool_calls=[call("tide", PORT, "a")]),
        result("high", "a"),
        assistant("High."),
    ],
}
BARE_TOOLS = [{"name": "tide", "parameters": SCHEMA}]
CALL_JSON = json.dumps({"name": "tide", "arguments": PORT})
FORMS = {
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "tide", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
        "messages": [
            user("Tide?"),
            assistant(
                [
                    {"type": "thinking", "thinking": "Look."},
                    {"type": "tool_use", "id": "a", "name": "tide", "input": PORT},
                ]
            ),
            user([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "high"}]}]),
            assistant([{"type": "text", "text": "High."}]),
        ],
    },
    "OpenAI's Responses": {
        "tools": [{"type": "function", **BARE_TOOLS[0]}],
        "messages": [
            {"type": "message", "role": "developer", "content": "Be brief."},
            user([{"type": "input_text", "text": "Tide?"}]),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]},
            {"type": "function_call", "call_id": "a", "name": "tide", "arguments": json.dumps(PORT)},
            {"type": "function_call_output", "call_id": "a", "output": "high"},
            assistant([{"type": "output_text", "text": "High."}]),
        ],
    },
    "Gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": BARE_TOOLS}],
        "contents": [
            {"role": "user", "parts": [{"text": "Tide?"}]},
            {
                "role": "model",
                "parts": [{"text": "Look.", "thought": True}, {"functionCall": {"name": "tide", "args": PORT}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": "high"}}]},
            {"role": "model", "parts": [{"text": "High."}]},
        ],
    },
    "typed parts": {
        "tools": json.dumps(BARE_TOOLS),
        "system_prompt": "Be brief.",
        "messages": [
            user([{"type": "text", "value": "Tide?"}], loss_weight=0),
            assistant(
                [{"type": "reasoning", "value": "Look."}, {"type": "tool_call", "value": CALL_JSON}], loss_weight=1
            ),
            {"role": "tool", "content": [{"type": "text", "value": "high"}]},
            assistant([{"type": "text", "value": "High."}]),
        ],
    },
    "ShareGPT as columns": {
        "System": "Be brief.",
        "Tools": BARE_TOOLS,
        "Conversations": {
            "from": ["human", "function_call", "observation", "gpt"],
            "value": ["Tide?", f"Look.\n</think>\n<tool_call>\n{CALL_JSON}\n</tool_call>", "high", "High."],
        },
    },
    "channels, padded by Arrow": {
        "tools": [
            {
                "name": "tide",
                "strict": None,
                "parameters": SCHEMA | {"properties": SCHEMA["properties"] | {"default": None}},
            }
        ],
        "messages": [
            *TIDE["messages"][:2],
            assistant("Look.", channel="analysis"),
            assistant(None, channel="commentary", tool_calls=[call("tide", PORT | {"city": None})]),
            result("high"),
            assistant("High.", channel="final"),
        ],
    },
    "a prompt and a completion": {
        "tools": BARE_TOOLS,
        "prompt": TIDE["messages"][:2],
        "completion": TIDE["messages"][2:],
    },
    "Python's notation": {"tools": repr(BARE_TOOLS), "messages": repr(TIDE["messages"])},
}


def unread(record, text="text", **fields):
    return sorted(read_document(record, ParseOptions(text, True, locate("."), **fields)).unread)


@pytest.mark.parametrize("form", FORMS)
def test_each_dialect_gives_the_same_conversation(form, rendered):
    expected, found = rendered(TIDE, FORMS[form])
    assert found == expected and "«Look.‹/think›" in expected
    assert unread(FORMS[form]) == []


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Hi", "input": "", "output": "Yo"},
        {"prompt": "Hi", "completion": "Yo", "label": True},
        {"Question": "Hi", "Answer": "Yo"},
        {"prompt": "Hi", "response": "No", "chosen": "Yo", "rejected": "No"},
        {"question": "Hi", "a": 1, "b": 2, "c": 1, "answer": "Yo"},
        {"messages": [*SIMPLE["messages"]], "answer": "42"},
        {"input": [user("Hi")], "output": "Yo", "reasoning": "off"},
        {"prompt": "Hi", "chosen": SIMPLE["messages"], "rejected": [user("Hi"), assistant("No")]},
        {"chosen": SIMPLE["messages"], "rejected": [user("Hi"), assistant("No")]},
        {"conversations": [{"from": "human", "value": "Hi"}], "chosen": {"from": "gpt", "value": "Yo"}},
    ],
)
def test_a_prompt_with_its_reply(record, rendered):
    assert rendered(record) == [HI + YO]


def test_what_goes_with_a_question(rendered):
    alpaca, quiz, earlier = rendered(
        {"instruction": "Spell a", "input": "a", "output": "A", "system": "S", "history": [["Hi", "Yo"]]},
        {"context": "C", "question": "Q", "choices": ["x", "y"], "answer": 1, "rationale": "Hm"},
        {"prompt": [*SIMPLE["messages"], user("Hi")], "completion": [assistant("Yo")]},
    )
    assert alpaca == f'‹message role="system"›S{END}' + HI + YO + HI.replace("Hi", "Spell a\n\na") + YO.replace(
        "Yo", "A"
    )
    assert "›C\n\nQ\n\nA. x\nB. y‹" in quiz and "«Hm‹/think›‹response›B‹" in quiz
    assert earlier == HI + YO.replace("«", "").replace("»", "") + HI + YO


@pytest.mark.parametrize(
    "mask",
    [
        *({name: 0} for name in ("weight", "loss_weight", "step_loss_mask", "loss_mask", "loss_scale")),
        *({name: False} for name in ("train", "training", "trainable", "loss", "label")),
        {"masked": True},
        {"Loss Weight": "0.0"},
        {"weight": 1, "train": "False"},
    ],
    ids=str,
)
def test_every_name_of_a_mask_is_obeyed(mask, rendered):
    first = [user("Hi"), assistant("No", **mask)]
    (found,) = rendered({"messages": [*first, *SIMPLE["messages"]]})
    assert found.count("«") == 1 and found.endswith(YO)


def test_masks_beside_the_messages_and_inside_a_reply(rendered):
    twice = SIMPLE["messages"] * 2
    parts = [{"type": "text", "text": "No", "train": False}, {"type": "text", "text": "Yo"}]
    by_message, by_reply, by_part = rendered(
        {"messages": twice, "loss_mask": [0, 0, 0, 1]},
        {"messages": twice, "loss_mask": [0, 1]},
        {"messages": [user("Hi"), assistant(parts)]},
    )
    assert by_message == by_reply == HI + YO.replace("«", "").replace("»", "") + HI + YO
    assert by_part == HI + YO.replace("«", "No«")
    with pytest.raises(ValueError, match="loss_mask has 3 entries for 4 messages"):
        rendered({"messages": twice, "loss_mask": [0, 1, 1]})


def test_a_record_that_is_marked_bad_is_left_out_but_a_class_is_no_mark(rendered, tmp_path):
    marks = [{"label": False}, {"label": 0}, {"kto_tag": "false"}, {"weight": 0}, {"label": True}, {"label": "math"}]
    assert rendered(*(SIMPLE | mark for mark in marks)) == [HI + YO] * 2
    with pytest.raises(ValueError, match=r"label must be 0 or 1, not 2.*--ignore-field label"):
        rendered(SIMPLE | {"label": 0}, SIMPLE | {"label": 2})
    assert rendered(SIMPLE | {"label": 0}, SIMPLE | {"label": 2}, ignored_fields=("label",)) == [HI + YO] * 2
    reviews = write_jsonl(tmp_path / "b.jsonl", [{"text": "bad", "label": 0}, {"text": "good", "label": 1}])
    assert documents(prepare(reviews, tmp_path / "plain")) == ["bad", "good"]


@pytest.mark.parametrize(
    ("reply", "thought", "response"),
    [
        (assistant("Hm</think>Yo"), "Hm", "Yo"),
        (assistant("Hm.\r\n</think>\r\n\r\nYo"), "Hm.", "Yo"),
        (assistant("Hm\n</think>Yo", reasoning="Hm"), "Hm", "Yo"),
        (assistant("<think>\nHm\n</think>Yo", reasoning="Ah"), "Ah\n\nHm", "Yo"),
        (assistant("<think></think>Yo", thinking="<think>Hm</think>"), "Hm", "Yo"),
        (assistant([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, "Yo"]), "Hm", "Yo"),
        *(
            (assistant(text), "", text)
            for text in (
                "End it with </think> then.",
                "Use `</think>`.",
                "End with **</think>** always.",
                "It stops at </think>\nThen go.",
                "</think> is a tag",
                "```\n</think>\n```",
            )
        ),
        (assistant("Write <think>a</think> b"), "", "Write <think>a</think> b"),
    ],
)
def test_thinking_is_trained_once_and_a_mention_of_its_tag_stays_text(reply, thought, response, rendered):
    (found,) = rendered({"messages": [user("Hi"), reply], "thinking": True})
    assert f"«{thought}‹/think›‹response›{response}‹/response›" in found


def test_a_tag_is_a_placeholder_only_for_what_the_record_lists(rendered, tmp_path):
    noise(28, 28).save(tmp_path / "a.png")
    (found,) = rendered({"messages": [user("<video> or <image>"), assistant("SVG has <image>.")], "image": "a.png"})
    assert "›<video> or <|media_begin|>" in found and "«SVG has <image>.‹" in found


def test_a_result_finds_its_name_in_a_call_that_is_text(rendered):
    (found,) = rendered({"messages": [user("Hi"), assistant(f"<tool_call>{CALL_JSON}</tool_call>"), result("high")]})
    assert 'role="tool" tool="tide" index="1"' in found


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": [-100, -100, 67, -100, 69, -100], "attention_mask": [1, 1, 1, 1, 1, 0]},
        {"labels": [-100, 67, -100, 69, -100, -100], "attention_mask": [1, 1, 1, 1, 1, 0]},
        {"completion_mask": [0, 0, 1, 0, 1, 1], "attention_mask": [1, 1, 1, 1, 1, 0]},
    ],
)
def test_token_ids_obey_their_masks_in_a_batch(fields, tmp_path):
    records = [{"input_ids": [65, 66], "labels": [65, 66]}, {"input_ids": [65, 66, 67, 68, 69, 0]} | fields]
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out", text_field="input_ids")
    assert conversations(dataset) == ["«AB»", "AB«C»D«E»"] and dataset.manifest.tokenizer.chat is None
    batch = Batch.empty(1, 5)
    batch.fill(0, dataset, [(2, 7)], 7)
    assert batch.targets.tolist() == [[-100, 67, -100, 69, -100]]


def test_labels_that_mask_nothing_give_plain_text_and_other_labels_are_refused(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"ids": [65, 66], "labels": [65, 66]}])
    assert documents(prepare(file, tmp_path / "out", text_field="ids")) == ["AB"]
    with pytest.raises(ValueError, match=r"labels must repeat the 2 token ids.*--ignore-field labels"):
        prepare(write_jsonl(file, [{"ids": [65, 66], "labels": [0, 3]}]), tmp_path / "tags", text_field="ids")


def test_texts_with_masks(tmp_path):
    record = {"segments": [{"label": False, "text": "Q: "}, {"label": True, "text": "A"}]}
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", [record]), tmp_path / "out", text_field="segments")
    assert conversations(dataset) == ["Q: «A[EOS]»"]


def test_every_field_without_an_effect_is_named():
    messages = [
        user("Hi", weight=1, lang="en"),
        assistant([{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Yo", "cite": [1]}], mask=0),
    ]
    record = {
        "messages": messages,
        "weight": 0.5,
        "reasoning": "Hm",
        "chat_template_kwargs": {"rules": "r"},
        "gap": None,
    }
    assert unread(record) == [
        *("chat_template_kwargs.rules", "messages.content.cite", "messages.content.data", "messages.lang"),
        *("messages.mask", "messages.weight", "reasoning", "weight"),
    ]
    assert unread({"meta": {"body": "a", "url": "u"}, "id": 0}, "meta.body") == ["id", "meta.url"]
    assert unread({"text": "a", "id": 1, "url": "u"}, ignored=("URL",)) == ["id"]


def test_prepare_shows_the_first_document_and_what_it_did_not_use(tmp_path):
    records = [SIMPLE | {"label": False}, *[SIMPLE] * 5000, SIMPLE | {"score": 3}]
    corpus = write_jsonl(tmp_path / "a.jsonl", records)
    command = "data", "prepare", corpus, "--out", tmp_path / "out", "--tokenizer", "bytes"
    done = k3(*command)
    assert '    . <|open|>message role="user"<|sep|>Hi' in done.stdout and "\n    + Yo<|close|>response" in done.stdout
    assert "have no effect: score" in done.stderr and "left out 1 of the records, which have label 0" in done.stderr
    again = k3_json(*command)
    assert (again["unread_fields"], again["left_out"]) == (["score"], {"have label 0 or false": 1})


def test_a_reply_that_is_json_stays_text_whatever_it_lists(rendered):
    for text in (json.dumps(SIMPLE["messages"]), '[{"text": "Dune", "author": "Herbert"}]'):
        assert rendered({"prompt": "Hi", "completion": text}) == [HI + YO.replace("Yo", text)]


def test_each_piece_of_a_reply_keeps_its_own_mask(rendered):
    spans = [{"begin_offset": 0, "end_offset": 1, "train": False}, {"begin_offset": 2, "end_offset": -1, "train": True}]
    parts = [
        {"type": "reasoning", "value": "Hm", "weight": 0},
        {"type": "tool_call", "value": CALL_JSON, "weight": 0},
        "Yo",
    ]
    by_span, by_part, by_channel = rendered(
        {"messages": [user("Hi"), assistant("NoYo", train_detail=spans)]},
        {"messages": [user("Hi"), assistant(parts)]},
        {"messages": [user("Hi"), assistant("Hm", channel="analysis", weight=0), assistant("Yo", channel="final")]},
    )
    assert by_span == HI + YO.replace("«", "No«")
    assert "‹think›Hm‹/think›«‹response›Yo‹/response›»‹tools›" in by_part and by_part.endswith(f"‹/tools›«{END}»")
    assert by_channel.endswith(f"‹think›Hm‹/think›«‹response›Yo‹/response›{END}»")


@pytest.mark.parametrize(
    ("choices", "answer", "reply"),
    [(["x", "y"], 1.0, "B"), (["1", "2", "3"], 2, "C"), ([5, 6], 6, "B"), ([1, 2, 3], 2, None), (["x", "y"], 2, None)],
)
def test_a_number_beside_choices(choices, answer, reply, rendered):
    record = {"question": "Q", "choices": choices, "answer": answer}
    if reply:
        assert f"«{reply}‹" in rendered(record)[0]
    else:
        with pytest.raises(ValueError, match=r"the answer 2 (could be|is no) (an )?index"):
            rendered(record)


def test_a_finished_dataset_of_an_earlier_release_stays_with_a_warning(tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", [SIMPLE])
    command = "data", "prepare", corpus, "--out", tmp_path / "out", "--tokenizer", "bytes"
    first = k3_json(*command)
    file = locate(tmp_path / "out/part-00000-00000/manifest.json")
    file.write_json({key: value for key, value in file.read_json().items() if key not in ("unread", "left_out")})
    done = k3(*command, "--json")
    assert json.loads(done.stdout) == first and "an earlier release made" in done.stderr

import errno
import fcntl
import gzip
import json
import tempfile
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from k3train.config.posttrain import RLTask
from k3train.errors import InputError
from k3train.posttrain.environments.answer_matching import CHECKS
from k3train.posttrain.environments.answers import Answers
from k3train.posttrain.environments.builtin import digits, riddles
from k3train.posttrain.environments.pool import EnvironmentPool, inspect_tasks
from k3train.posttrain.environments.problem_cache import ProblemCache, ProblemRow
from k3train.storage import locate

ASKED = [{"role": "user", "content": "2+2?"}]


def written(folder, *records):
    lines = [record if isinstance(record, str) else json.dumps(record) for record in records]
    (folder / "problems.jsonl").write_text("".join(f"{line}\n" for line in lines))
    return str(folder / "problems.jsonl")


def score(environment, index, content, thinking=None):
    environment.start(index)
    assert not environment.step({"content": content, "reasoning_content": thinking, "tool_calls": []})
    return environment.verify()


@pytest.mark.parametrize(
    ("check", "answer", "right", "wrong"),
    [
        ("exact", "New York", ["new  york.\n", "**New York**", "Ｎew York"], ["York", "not New York", ""]),
        ("exact", ".5", [".5"], ["5"]),
        ("number", "1,200", ["3 times 400 is $1200.", "1,200.00", "1.2e3"], ["1200 or 3", "-1200", "1.200", "x"]),
        ("number", "-0.5", ["it is −.5", "-1/2", r"-\frac{1}{2}", "-$0.50"], ["0.5", "1-0.5", "1/0", "9" * 9000]),
        ("number", "3", ["1,2,3", "pages 1-3", "3%"], ["3,000", "1e999999999", "0.3"]),
        ("boxed", r"\frac{1}{2}", [r"\boxed{3} no \boxed{\dfrac12}", r"$\boxed{0.5}$"], ["0.5", r"\boxed{\frac{1}{2}"]),
        ("boxed", r"\{x^{2}, 1\}", [r"\boxed{\left\{ x^{2},1 \right\}}"], [r"\boxed{x^{2}}", r"\boxed{}"]),
        ("boxed", "1", [r"\boxed{\text{1}}"], [r"\boxed{__import__('os').getpid() and 1}", r"\boxed{2-1}"]),
        ("contains", "12", ["so 12, I think", "是12个"], ["120", "12.5", "3.12"]),
        ("contains", "C++ (a", ["Use c++ (a language)"], ["abc++ (a"]),
        ("contains", "北京", ["首都是北京市"], ["南京"]),
        ("auto", "4", ["It is 4.", r"\boxed{4} in 2 steps"], [r"\boxed{5}, not 4", "4 or 5"]),
        ("auto", "Paris", ["paris", r"So \boxed{Paris}"], ["Lyon or Paris", "3"]),
    ],
)
def test_checks(check, answer, right, wrong):
    assert [text for text in right + wrong if CHECKS[check](text, ["other", answer])] == right


def test_no_reply_makes_a_check_slow():
    for piece in ("1", "1,", ",000", "1.", "\\boxed{", "\\frac{1", "\\text{", " ", "{", "-$"):
        for check in CHECKS.values():
            began = time.process_time()
            text = piece * (40_000 // len(piece))
            check(text, ["1", "a"]), check(f"\\boxed{{{text}}}", ["1", "a"])
            assert time.process_time() - began < 1  # Milliseconds if linear, and many seconds if quadratic.


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "2+2?", "answer": 4},
        {"question": "2+2?", "answer": "2+2 = <<2+2=4>>4, not 5\n#### 4"},
        {"problem": "2+2?", "solution": r"It is $\boxed{4}$, as 1 shows.", "answer": None},
        {"Question": "2+2?", "Answers": ["four", "4.0"]},
        {"prompt": ASKED, "reward_model": {"ground_truth": "4"}},
        {"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "<think>5?</think>4"}]},
        {"messages": json.dumps(ASKED), "label": "4"},
        {"question": "2+2?", "a": 2, "b": 2, "c": 0, "solution": "#### 4", "correct": True},
    ],
)
def test_the_usual_forms_are_one_problem(tmp_path, record):
    environment = Answers(written(tmp_path, record))
    assert environment.start(0).prompt == ASKED
    assert [score(environment, 0, *reply) for reply in (["4"], ["5"], ["", "4"], ["4", "5"])] == [1, 0, 0, 1]


def test_options(tmp_path):
    path = written(tmp_path, {"q": "2+2?", "a": {"b": 0}, "id": 0, "reference_length": "30"})
    plain = Answers(path, chat=False, prompt_field="q", answer_field="a.b", suffix=" A:")
    problem = plain.start(0)
    assert (problem.prompt, problem.reference_length, problem.id[:2], score(plain, 0, "0")) == ("2+2? A:", 30, "0-", 1)
    judged = Answers(path, check="none", prompt_field="q", system="Be brief.")
    assert judged.start(0).prompt == [{"role": "system", "content": "Be brief."}, *ASKED] and score(judged, 0, "") == 0


def test_gaps_as_a_table_writes_them(tmp_path):
    gaps = [{"id": 1.0, "reference_length": float("nan")}, {"id": 1}]
    environment = Answers(written(tmp_path, *({"prompt": "a", "answer": 1} | gap for gap in gaps)))
    assert environment.start(0) == environment.start(1)


def test_a_snapshot_keeps_its_answer_when_the_file_changes(tmp_path):
    (before := Answers(written(tmp_path, {"prompt": "2+2?", "answer": 4}))).start(0)
    (after := Answers(written(tmp_path, {"prompt": "2+3?", "answer": 5}))).restore(before.snapshot())
    after.step({"content": "4"})
    assert after.verify() == 1


def test_a_file_reads_alike_however_it_was_saved(tmp_path):
    import pyarrow.parquet

    records = [{"prompt": [{"role": "user", "content": f"é {n}?"}], "answer": str(n)} for n in range(3)]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    forms = [lines.encode("utf-8-sig"), gzip.compress(lines.encode("utf-16")), json.dumps(records, indent=2).encode()]
    for number, data in enumerate(forms):
        (tmp_path / str(number)).write_bytes(data)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "3")
    for file in tmp_path.iterdir():
        environment = Answers(str(file))
        assert [environment.start(n).prompt for n in range(len(environment))] == [one["prompt"] for one in records]
        assert score(environment, 2, "2") == 1


@pytest.mark.xdist_group("s3")
def test_a_file_in_s3(s3):
    (file := locate(f"{s3}/problems.jsonl.gz")).write_bytes(gzip.compress(b'{"prompt": "2+2?", "answer": 4}'))
    assert Answers(str(file)).start(0).prompt == ASKED


def test_bad_lines_are_named_together_before_the_queue(tmp_path):
    good = {"prompt": "2+2?", "answer": 4}
    film = [{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}]
    bad = {
        '{"prompt": "cut': "not valid JSON",
        '{"text": "a", "answer": 1}': "no prompt; the record has text, answer. Name its field",
        '{"prompt": "a"}': "no answer",
        '{"prompt": " ", "answer": 1}': "the field 'prompt' is empty",
        '{"prompt": "a", "answer": {"b": 1}}': "an answer must be text or a number",
        '{"prompt": "a", "answer": "one"}': 'the answer "one" is not a number',
        '{"prompt": "a", "answer": 1, "reference_length": 0}': "reference_length must be",
        '{"messages": [{"role": "usr", "content": "a"}], "answer": 1}': 'message 1: the role "usr" is unknown',
        json.dumps({"messages": film, "answer": 1}): "it has a video",
        json.dumps({"prompt": "a", "solution": "First, " * 40}): "the answer has 279 characters",
        "3": "it must be an object",
    }
    path = written(tmp_path, good, *bad, good)
    with pytest.raises(InputError, match=r"rl.tasks.1: 11 of 13 problems") as caught:
        inspect_tasks([RLTask(path="builtin:digits"), RLTask(path=path, options={"check": "number"})], 60)
    for line, reason in enumerate(bad.values(), 2):
        assert f"{path}:{line}: {reason}" in str(caught.value)


def test_a_missing_or_empty_file(tmp_path):
    for path, message in [(written(tmp_path), "has no problems"), (tmp_path, "is a folder"), ("no", "no such file")]:
        with pytest.raises(InputError, match=message):
            Answers(str(path))


def test_a_pool_reads_a_file_once_and_an_id_follows_its_problem(tmp_path):
    records = [{"prompt": f"{n}?", "answer": n} for n in range(50)]
    tasks = [RLTask(path=written(tmp_path, *records))]
    with closing(EnvironmentPool(tasks, 2, 60)) as pool:
        written(tmp_path, *reversed(records))
        for worker in list(pool._workers):
            worker.process._worker.kill()
        while pool.start(0, 0).exception() or pool.start(0, 0).exception():
            pass
        openings = [future.result() for future in [pool.start(0, n) for n in range(50)]]
    assert [opening.prompt[0]["content"] for opening in openings] == [record["prompt"] for record in records]
    assert inspect_tasks(tasks, 60) == [(50, openings[-1], [], None)]


def test_the_built_in_sets():
    numbers = digits()
    assert len({numbers.start(n).prompt for n in range(len(numbers))}) == 1000 and numbers.start(372).prompt == "372>"
    assert [score(numbers, 372, text) for text in ("3", "7 x23.", "37", "")] == [1, 1, 0, 0]
    for ask, size, answer in [("who", 128, "Ann"), ("colour", 128, "blue"), ("both", 256, "Ann")]:
        environment = riddles(ask)
        assert len({str(environment.start(n).prompt) for n in range(len(environment))}) == size
        assert (score(environment, 0, answer), score(environment, 0, "Ann blue")) == (1, 0)


def test_problems_are_kept_where_tmpdir_has_no_locks(monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", no_locks)
    with tempfile.TemporaryFile() as shared:
        rows = [ProblemRow("a", ["1"]), ProblemRow("b", ["2"], "second", 4.0)]
        cache = ProblemCache(lambda: SimpleNamespace(rows=lambda: rows, unread={"hint"}), shared.fileno())
        assert list(cache) == rows and cache.unread_fields == ["hint"] and not shared.read()


def test_a_later_worker_finds_the_rows_and_the_unread_fields_in_the_cache(tmp_path):
    rows = [ProblemRow("a", ["1"]), ProblemRow("b", ["2"])]
    with open(tmp_path / "cache", "w+b") as shared:
        shared.write(bytes(64) + b"left by a worker that died" * 20)
        shared.flush()
        ProblemCache(lambda: SimpleNamespace(rows=lambda: rows, unread={"hint", "author"}), shared.fileno())
        cache = ProblemCache(lambda: pytest.fail("the source was read again"), shared.fileno())
        assert (list(cache), cache[-1], cache.unread_fields) == (rows, rows[-1], ["author", "hint"])


def question(environment, index=0):
    return environment.start(index).prompt[-1]["content"]


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["red", "green", "blue"], "answer": "B"},
        {"choices": ["red", "green", "blue"], "answer": 1},
        {"options": ["A)red", "B)green", "C)blue"], "correct": "B"},
        {"options": {"A": "red", "B": "green", "C": "blue"}, "label": "b", "answer": None},
        {"choices": {"text": ["red", "green", "blue"], "label": ["A", "B", "C"]}, "answerKey": "B"},
        {"choices": "['red', 'green', 'blue']", "answer": "Green"},
        {"choices": "['red' 'green' 'blue']", "answer": [0, 1, 0]},
        {"A": "red", "B": "green", "C": "blue", "answer": "(B)"},
    ],
)
def test_choices_are_shown_and_the_letter_or_the_text_counts(tmp_path, fields):
    environment = Answers(written(tmp_path, {"passage": "Grass.", "question": "Colour?"} | fields))
    assert question(environment) == "Grass.\n\nColour?\n\nA. red\nB. green\nC. blue" and not environment.unread_fields
    replies = "B", "The answer is (B).", "green", r"\boxed{B}", "B. green", "A", "1", "red", "C. green"
    assert [score(environment, 0, reply) for reply in replies] == [1, 1, 1, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(("other", "right"), [(0, "C"), ("y", "B"), (3, "B")])
def test_the_whole_file_tells_an_index_from_a_choices_text(tmp_path, other, right):
    numbers = {"question": "Pick.", "choices": ["1", "2", "3"], "answer": 2}
    environment = Answers(
        written(tmp_path, numbers, {"question": "Pick.", "choices": ["x", "y", "z"], "answer": other})
    )
    assert [letter for letter in "ABC" if score(environment, 0, letter)] == [right]


def test_several_choices_at_once_and_one_that_is_not_there(tmp_path):
    record = {"question": "Pick.", "choices": ["5 apples", "5 pears", "z"]}
    environment = Answers(written(tmp_path, record | {"answer": "AC"}, record | {"answer": "A"}))
    assert [score(environment, 0, reply) for reply in ("AC", r"\boxed{A, C}", "A", "ABC")] == [1, 1, 0, 0]
    assert [score(environment, 1, reply) for reply in ("A", "5 pears")] == [1, 0]
    with pytest.raises(InputError, match='the answer "D" is none of its choices'):
        Answers(written(tmp_path, record | {"answer": "D"}))


def test_context_is_added_once_never_from_the_answer_and_the_rest_is_named(tmp_path):
    record = {"prompt": "Grass. Colour?", "context": "Grass.", "question": "Colour?", "body": "green", "hint": "g"}
    path = written(tmp_path, record | {"answers": {"text": ["green"], "answer_start": [0]}})
    environment = Answers(path, answer_field="body")
    assert (question(environment), environment.unread_fields) == ("Grass. Colour?", ["answers", "hint"])
    environment = Answers(path, ignore_fields=("body", "hint"))
    assert (question(environment), environment.unread_fields) == ("Grass. Colour?", ["answers.answer_start"])
    assert score(environment, 0, "Green") == 1


def test_a_field_that_is_named_for_an_index_is_one_and_a_short_context_is_kept(tmp_path):
    record = {"context": "5", "question": "15?", "choices": ["1", "2", "3"], "answer_index": 2}
    environment = Answers(written(tmp_path, record))
    assert question(environment).startswith("5\n\n15?") and (
        score(environment, 0, "C"),
        score(environment, 0, "B"),
    ) == (1, 0)

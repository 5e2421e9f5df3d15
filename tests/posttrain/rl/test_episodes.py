"""Episodes with a script in the model's place."""

import json
import random
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from k3train import load_config
from k3train.data.chat.parser import ReplyParser
from k3train.data.prepare.encode import DatasetKind, Encoder
from k3train.data.prepare.records import ParseOptions, Record
from k3train.data.tokenizer import load_tokenizer
from k3train.posttrain.environments.pool import EnvironmentPool
from k3train.posttrain.rl.episodes import EpisodeRunner
from k3train.posttrain.rl.finished_groups import FinishedGroups
from k3train.posttrain.rl.prompt_sampler import PromptRef
from k3train.posttrain.rl.rollout import Rollout, RolloutPhase
from k3train.posttrain.rl.transcript import Transcript
from k3train.storage import locate

TASKS = "rl.tasks=[{environment: mailbox}, builtin:riddles]"
CONFIG = load_config("tiny-rl", [TASKS, "data.seq_len=8192", "rl.snapshot_kb=16"])
TOKENIZER = load_tokenizer("bytes")


@pytest.fixture(scope="module")
def pool():
    with closing(EnvironmentPool(CONFIG.rl.tasks, 1, 60)) as pool:
        yield pool


def tuned_on(messages, tools=()):
    """The tokens that supervised tuning would have, and which of them it would train on."""
    record = Record("", 0, lambda: {"messages": messages, "tools": list(tools), "thinking_effort": "low"})
    encoded = Encoder(TOKENIZER, 0, DatasetKind.CHAT)([record], ParseOptions("text", True, locate(".")))
    return encoded.tokens, encoded.trained


def reply(thought, content="", **calls):
    listed = [{"function": {"name": name, "arguments": json.dumps(given)}} for name, given in calls.items()]
    return {"role": "assistant", "content": content, "reasoning_content": thought, "tool_calls": listed}


def played(pool, task, replies, config=CONFIG):
    """It goes through bytes at each turn and within one, as a paused one would."""
    episodes = EpisodeRunner(config, pool, Transcript(TOKENIZER, None))
    rollout = Rollout(PromptRef(0, task, 3, "low"), 0)
    for step, message in enumerate([*replies, None], 1):
        while rollout.is_open and rollout.phase is not RolloutPhase.WRITING:
            rollout = Rollout.from_bytes(rollout.to_bytes() + bytes(9))
            episodes.collect_results(episodes.submit_calls([rollout]), 60, lambda: None)
        if message:
            tokens, trained = tuned_on([{"role": "user", "content": "?"}, message])
            for token in tokens[trained].tolist():
                if rollout.phase is RolloutPhase.WRITING:
                    rollout = rollout if rollout.generated % 23 else Rollout.from_bytes(rollout.to_bytes())
                    episodes.add_token(rollout, token, -1.0, step)
    return rollout


REPLIES = [reply("Look.", search_mail={"query": "a"}, list_events={}), reply("Hm.", nothing={}), reply("So.", "Done.")]


def test_a_rollout_has_the_tokens_of_tuning_and_trains_on_no_tool_output(pool):
    rollout = played(pool, 0, REPLIES)
    opening = pool.start(0, 3).result()
    assert [m["role"] for m in rollout.messages] == ["assistant", "tool", "tool", "assistant", "tool", "assistant"]
    tokens, trained = tuned_on([*opening.prompt, *rollout.messages], opening.tools)
    assert list(rollout.tokens) == tokens.tolist()
    assert (np.array(rollout.steps) > 0).tolist() == trained.tolist()
    assert (rollout.phase, rollout.score, rollout.truncated) == (RolloutPhase.DONE, 0, False)
    assert rollout.length == trained.sum(), "an agent's budget counts all that it wrote"


def test_without_tools_a_budget_counts_the_thinking(pool):
    short, long = (played(pool, 1, [reply("a" * size, "b" * 50)]) for size in (10, 30))
    assert long.length - short.length == 20 and 10 <= short.length < 20


def test_an_episode_ends_after_its_last_turn(pool):
    turns = pool.start(0, 3).result().max_turns
    rollout = played(pool, 0, REPLIES[1:2] * (turns + 1), CONFIG.replace(data={"seq_len": 32768}))
    assert rollout.phase is RolloutPhase.DONE and sum(m["role"] == "assistant" for m in rollout.messages) == turns


def test_half_a_call_is_not_run(pool):
    rollout = played(pool, 0, REPLIES[:1], CONFIG.replace(rl={"max_new_tokens": 110}))
    assert (rollout.phase, rollout.truncated, rollout.generated) == (RolloutPhase.DONE, True, 110)
    assert [message["tool_calls"] for message in rollout.messages] == [[]]


def test_tool_output_with_no_room_ends_the_episode_with_a_score(pool):
    whole = played(pool, 0, REPLIES[:1])
    rollout = played(pool, 0, REPLIES[:1], CONFIG.replace(data={"seq_len": len(whole.tokens)}))
    assert (rollout.phase, rollout.truncated, rollout.score, len(rollout.messages)) == (RolloutPhase.DONE, True, 0, 1)


def test_a_prompt_with_no_room_fails_its_rollout(pool):
    rollout = played(pool, 0, [], CONFIG.replace(data={"seq_len": 100}))
    assert (
        rollout.phase is RolloutPhase.FAILED and "data.seq_len=100" in rollout.fault and "problem 3:" in rollout.fault
    )


def test_the_last_token_of_a_reply_costs_no_more_than_another(pool, monkeypatch):
    episodes = EpisodeRunner(CONFIG, pool, Transcript(TOKENIZER, None))
    rollout = played(pool, 1, [])
    read = []
    monkeypatch.setattr(ReplyParser, "add", lambda _, token: read.append(token))
    for token in [*b"Let me see.", TOKENIZER.info.eos_id]:
        episodes.add_token(rollout, token, -1.0, 1)
        assert read.pop() == token and not read
    assert rollout.phase is RolloutPhase.ACTING


def test_no_garbage_fails_a_rollout(pool):
    """That would leave it out of its group, and so spare it its low reward."""
    opens = ["tools", "json", "think", 'call tool=""', 'call tool="send_mail"', 'call tool="search_mail"', "call"]
    opens += ['argument key="query" type="object"', 'argument key="to" type="array"', "argument"]
    texts = ['"\\ud800"', "[1]", '{"query": "\\udc00"}', "1e999", "NaN", "<image>", "<think>", "[" * 1100, "\0", " "]
    pieces = [[246, *tag.encode(), 248] for tag in opens] + [list(text.encode()) for text in texts]
    pieces += [[247, *b"call", 248], [247, *b"argument", 248], [0x80], [246], [248], [254], [300], [245], [245], [245]]
    episodes = EpisodeRunner(CONFIG, pool, Transcript(TOKENIZER, None))
    choose = random.Random(0).choice
    rollouts = [Rollout(PromptRef(n, 0, n, choose(["low", None])), 0) for n in range(60)]
    while any(rollout.is_open for rollout in rollouts):
        episodes.collect_results(episodes.submit_calls(rollouts), 60, lambda: None)
        for rollout in rollouts:
            while rollout.phase is RolloutPhase.WRITING:
                for token in choose(pieces):
                    if rollout.phase is RolloutPhase.WRITING:
                        episodes.add_token(rollout, token, -1.0, 1)
    assert {rollout.fault for rollout in rollouts} == {None}
    assert sum(message["role"] == "tool" for rollout in rollouts for message in rollout.messages) > 30


def test_a_reply_with_a_malformed_call_runs_nothing_and_is_counted(pool):
    episodes = EpisodeRunner(CONFIG, pool, Transcript(TOKENIZER, None))
    rollout = played(pool, 0, REPLIES[1:2])
    before = rollout.state
    sent = reply("So.", send_mail={"to": ["a@example.com"], "subject": "s", "body": "b"}, search_mail={"query": "a"})
    tokens, trained = tuned_on([{"role": "user", "content": "?"}, sent])
    for token in bytes(tokens[trained].tolist()).replace(b'argument key="query"', b'argement key="query"'):
        episodes.add_token(rollout, token, -1.0, 2)
    episodes.collect_results(episodes.submit_calls([rollout]), 60, lambda: None)
    assert (rollout.phase, rollout.state) == (RolloutPhase.WRITING, before)
    shown = TOKENIZER.decode(rollout.tokens[-330:])
    assert 'tool="send_mail" index="1"<|sep|>Error: it was not run' in shown
    assert 'tool="search_mail" index="2"<|sep|>Error: the call is malformed: there is no element' in shown
    mesh = SimpleNamespace(world=SimpleNamespace(all_reduce=lambda values: values), device="cpu")
    groups = FinishedGroups(mesh, [rollout.prompt_ref], 1, [rollout], lambda _: None)
    assert (groups.calls.item(), groups.malformed_calls.item(), groups.tool_errors.item()) == (3, 1, 1)

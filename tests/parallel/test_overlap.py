"""The overlapped schedule: its slots, the turns of its two passes, and that it changes no bit of the gradients."""

import itertools
import threading

import pytest
import torch

from k3train.config.parallel_checks import world_size
from k3train.data.loader import Loader
from k3train.kernels.matmul_hook import before_matmul
from k3train.kernels.reference import loss
from k3train.launch.agent import stack_reporter
from k3train.parallel.overlap import turns
from k3train.parallel.overlap.script import Link, Segment
from k3train.parallel.overlap.turn_plan import BACKWARD, FORWARD, plan_turns
from k3train.parallel.overlap.turns import Pass, PassOverlap, begin_transfer
from k3train.parallel.pipeline.overlapped import overlapped_slots
from tests.support.activations import with_memory
from tests.support.layouts import TWO_LAYERS, configured
from tests.support.ranks import new_module, on_ranks

CPU = torch.device("cpu")


@pytest.mark.parametrize(("ranks", "virtual", "micros"), list(itertools.product([2, 3, 8], [1, 3], [1, 5, 16])))
def test_the_slots_do_all_the_work_even_if_every_batch_of_transfers_blocks(ranks, virtual, micros):
    stages = ranks * virtual
    halves = [[half for slot in overlapped_slots(r, ranks, virtual, micros) for half in slot] for r in range(ranks)]
    done = []
    posted = [set() for _ in range(ranks)]

    def counterpart(action):
        verb, direction = action.kind.split("_")
        step = 1 if (verb == "send") == (direction == "forward") else -1
        return (f"{'receive' if verb == 'send' else 'send'}_{direction}", action.stage + step, action.micro)

    while any(halves):
        before = sum(map(len, halves)), sum(map(len, posted))
        for rank, waiting in enumerate(halves):
            if waiting:
                if waiting[0].compute and waiting[0].compute not in done:
                    done.append(waiting[0].compute)
                posted[rank] |= set(waiting[0].transfers)
                if all(other in posted[other[1] % ranks] for other in map(counterpart, waiting[0].transfers)):
                    waiting.pop(0)
        assert (sum(map(len, halves)), sum(map(len, posted))) != before, "a deadlock"
    for micro in range(micros):
        route = [(action.kind, action.stage) for action in done if action.micro == micro]
        assert route == [("forward", s) for s in range(stages)] + [("backward", s) for s in reversed(range(stages))]


def scripted(name, script, log):
    """Returns a pass in which "m" is a matmul and "x" an exchange that is waited for at once."""

    def run():
        for step in script:
            if step == "m":
                before_matmul(100)
                log.append(f"{name}m")
            else:
                before_wait = begin_transfer(Link.NETWORK, 1)
                log.append(f"{name}(")
                before_wait()
                log.append(f"{name})")

    return Pass(name, run)


def run_pairs(forward, backward):
    """Returns the logs of two pairs: the first has no plan, and the second has one from the first's scripts."""
    overlap = PassOverlap(CPU)
    logs = [[], []]
    for log in logs:
        overlap.run_pair(scripted("f", forward, log), scripted("b", backward, log))
    return logs


def exposed(log):
    """Counts the exchanges during which nothing computes."""
    starts = [(index, entry[0]) for index, entry in enumerate(log) if entry.endswith("(")]
    return sum(not {"fm", "bm"} & set(log[index : log.index(f"{name})", index)]) for index, name in starts)


def test_the_plan_hides_exchanges_that_switching_at_every_wait_leaves_exposed():
    unplanned, planned = run_pairs("mmmmxxmmxxm" * 3, "mmxxmmmmxxmmxmmmm" * 3)
    assert sorted(planned) == sorted(unplanned)
    assert exposed(planned) == 0 and exposed(unplanned) >= 6


def test_a_plan_keeps_the_passes_in_step_and_has_every_segment():
    layer = (Segment(matmul=5, begins=((Link.NODE, 100),)), Segment(matmul=9))
    plan = plan_turns(layer * 200, layer * 400)
    assert (plan.count(FORWARD), plan.count(BACKWARD)) == (400, 800)
    assert 160 < plan[:600].count(FORWARD) < 240


def test_a_pass_that_strays_from_its_script_still_runs_whole():
    overlap = PassOverlap(CPU)
    for forward, backward in (("mxm" * 4, "mxmm" * 4), ("x", "mxmm" * 9), ("xm" * 20, "")):
        log = []
        overlap.run_pair(scripted("f", forward, log), scripted("b", backward, log))
        for name, script in (("f", forward), ("b", backward)):
            assert "".join(entry[1] for entry in log if entry[0] == name) == script.replace("x", "()")


@pytest.mark.parametrize("failing", [0, 1], ids=["forward", "backward"])
def test_an_error_in_one_pass_unwinds_the_other_and_is_raised(failing):
    unwound = []

    def work(fails):
        try:
            for step in range(50):
                begin_transfer(Link.NODE, 1)()
                if fails and step == 20:
                    raise ValueError("planted")
            pytest.fail("the other pass went on")
        finally:
            unwound.append(fails)

    overlap = PassOverlap(CPU)
    with pytest.raises(ValueError, match="planted"):
        overlap.run_pair(Pass("f", lambda: work(failing == 0)), Pass("b", lambda: work(failing == 1)))
    assert unwound == [True, False]
    overlap.run_pair(scripted("f", "m", []), scripted("b", "m", []))
    assert turns.thread_with_turn() is None


def test_a_hang_is_reported_where_the_pass_with_the_turn_stands():
    reports = []

    def stuck_forward():
        reporter = threading.Thread(target=lambda: reports.append(stack_reporter._format_stacks()))
        reporter.start()
        reporter.join()

    PassOverlap(CPU).run_pair(Pass("f", stuck_forward), scripted("b", "x", []))
    ((text, _),) = reports
    assert "in stuck_forward" in text.split("Thread 0x")[-1]


def gradients_and_scripts(config):
    """Returns the names of the gradients that differ from 1F1B's, and the scripts of the overlapped passes."""
    gradients = []
    for schedule in ("1f1b", "overlapped"):
        module = new_module(config.replace(parallel={"schedule": schedule}))
        module.start()
        module.forward_backward()
        gradients.append(module.model.gradients())
    expected, ours = gradients
    assert ours.keys() == expected.keys()
    differing = [name for name in ours if not ours[name].equal(expected[name])]
    return differing, module.mesh.pp.rank, module.model._overlap._scripts


@pytest.mark.parametrize(
    ("layout", "policies"),
    [
        ("cp=2 ep=2 context_attention=latent balanced_experts=true", "activations=recompute"),
        pytest.param("dp=2 ep=2 sharding=zero3", "residuals=recompute activations=offload", marks=pytest.mark.slow),
        pytest.param("tp=2 cp=2 ep=4 balanced_experts=true", "elementwise=recompute", marks=pytest.mark.slow),
        pytest.param("pp=2 dp=2 tp=2 ep=4 balanced_experts=true", "activations=fp8_offload", marks=pytest.mark.slow),
    ],
)
def test_all_ranks_of_a_stage_take_the_same_turns_and_get_the_gradients_of_1f1b(layout, policies, mixed_data):
    """Images, packed documents and routing all differ between the ranks."""
    config = with_memory(configured(mixed_data, layout, "train.micro_batch=1", "train.global_batch=4"), policies)
    config = config.replace(train={"global_batch": 8}) if config.parallel.pp > 1 else config
    first_of_stage = {}
    for differing, stage, scripts in on_ranks(world_size(config), gradients_and_scripts, config):
        assert differing == []
        assert all(any(s.matmul for s in script) and any(s.begins for s in script) for script in scripts.values())
        assert scripts and scripts == first_of_stage.setdefault(stage, scripts)


def with_a_chunk_for_each_token(config):
    """The second data-parallel rank gets fewer targets than the first."""
    read_batch = Loader.batch

    def masked_batch(loader, step):
        batch = read_batch(loader, step)
        batch.targets[:, : 24 * (torch.distributed.get_rank() // 2)] = -1
        return batch

    Loader.batch = masked_batch
    loss._CHUNK_LOGITS = 1
    return gradients_and_scripts(config)


@pytest.mark.slow
def test_the_turns_do_not_depend_on_how_many_tokens_have_a_loss(mixed_data):
    """A custom loss gathers once for each chunk of those tokens. The draft's does likewise."""
    settings = ["train.micro_batch=1", "train.global_batch=8", "train.loss=k3train:ZLoss"]
    config = configured(mixed_data, "dp=2 tp=2 ep=4", *TWO_LAYERS, *settings)
    results = on_ranks(4, with_a_chunk_for_each_token, config)
    for differing, _, scripts in results:
        assert differing == []
        assert scripts == results[0][2]

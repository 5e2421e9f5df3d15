import functools
import itertools

import pytest
import torch

from k3train.config.parallel_checks import world_size
from k3train.parallel.fsdp import parameter_groups
from k3train.parallel.gloo_pair import FSDPAllGather, FSDPReduceScatter
from k3train.parallel.pipeline.schedule import training_order
from tests.support.ranks import new_module, on_ranks
from tests.support.training import quick


@pytest.mark.parametrize("name", ["1f1b", "zero_bubble"])
@pytest.mark.parametrize(("ranks", "virtual", "micros"), list(itertools.product([2, 4], [1, 2], [1, 2, 8])))
def test_torchs_schedules_do_all_the_work_and_both_sides_post_transfers_in_one_order(name, ranks, virtual, micros):
    orders = [training_order(name, rank, ranks, virtual, micros) for rank in range(ranks)]
    kinds = ["forward", "backward"] if name == "1f1b" else ["forward", "backward_inputs", "backward_weights"]
    done = sorted(action for order in orders for action in order if action.kind in kinds)
    assert done == sorted(itertools.product(kinds, range(ranks * virtual), range(micros)))

    def transfers(rank, peer):
        steps = {"send_forward": 1, "receive_backward": 1, "receive_forward": -1, "send_backward": -1}
        moves = [(a, a.stage + steps[a.kind]) for a in orders[rank] if a.kind in steps]
        return [(a.kind.split("_")[1], {a.stage, other}, a.micro) for a, other in moves if other % ranks == peer]

    for rank in range(ranks):
        assert transfers(rank, (rank + 1) % ranks) == transfers((rank + 1) % ranks, rank)


def test_one_f_one_b_holds_no_more_micro_batches_than_there_are_later_ranks():
    for rank in range(4):
        changes = (
            {"forward": 1, "backward": -1}.get(action.kind, 0) for action in training_order("1f1b", rank, 4, 1, 16)
        )
        assert max(itertools.accumulate(changes)) == 4 - rank


def pipeline_bytes(config):
    module = new_module(config)
    module.start()
    module.forward_backward()
    return module.mesh.pp.sent_bytes


@pytest.mark.parametrize(("ranks", "virtual"), [(4, 1), (4, 2), (2, 4)])
def test_block_traffic_follows_the_cached_formula(ranks, virtual, text_data, tmp_path):
    """Each stage makes one block. The embedding is one more, which each later rank gets once."""
    stages = ranks * virtual
    layout = [f"model.num_hidden_layers={stages}", f"parallel.pp={ranks}", f"parallel.virtual_stages={virtual}"]
    sent = sum(on_ranks(ranks, pipeline_bytes, quick(tmp_path, text_data, *layout)))
    published = ranks * (ranks - 1) // 2 + (virtual - 1) * ranks**2
    # The published count also sends a rank, on each later visit, the block that it made itself on the visit before.
    blocks = published - (virtual - 1) * ranks + (ranks - 1)
    assert sent == blocks * 2 * (2 * 32) * 64 * 4  # Both ways, for two rows of 32 tokens, 64 wide, in float32.


def collectives_around_the_schedule(config):
    """Returns how many of FSDP's gathers and reductions come before the schedule, within it and after it."""
    module = new_module(config)
    module.start()
    counts = [0]
    run_schedule = module.model._run_schedule

    def marking(micros):
        counts.append(0)
        run_schedule(micros)
        counts.append(0)

    def counting(collective, *arguments, **keywords):
        counts[-1] += 1
        return collective(*arguments, **keywords)

    module.model._run_schedule = marking
    for kind in (FSDPAllGather, FSDPReduceScatter):
        kind.__call__ = functools.partialmethod(lambda *a, call=kind.__call__, **k: counting(call, *a, **k))
    module.forward_backward()
    return counts


def test_under_zero1_no_stage_waits_for_the_gathers_and_reductions_of_another(text_data, tmp_path):
    layout = ["parallel.pp=2", "parallel.dp=2", "parallel.sharding=zero1", "train.global_batch=4"]
    for before, within, after in on_ranks(4, collectives_around_the_schedule, quick(tmp_path, text_data, *layout)):
        assert before == after > 0 and within == 0


def gathered_gradient_dtypes(config):
    module = new_module(config)
    module.start()
    module.forward_backward()
    (stage,) = module.model._stages.values()
    weights = [p for unit in stage.sharding._units for group in parameter_groups(unit) for p in group.fsdp_params]
    return {p._param_fqn for p in weights if p.unsharded_param.grad_dtype != torch.float32}


def test_gathering_all_units_at_once_leaves_each_its_own_dtype_of_gradient(text_data, tmp_path):
    config = quick(tmp_path, text_data, "parallel.pp=2", "train.dtype=bfloat16")
    assert on_ranks(2, gathered_gradient_dtypes, config) == [{"model.embed_tokens.weight"}, {"model.lm_head.weight"}]


def gradient_memory(config):
    """Returns the bytes of the gradients' shards, the most that is ever unsharded, and the gathers per unit."""
    module = new_module(config)
    held = []
    module.start()
    (stage,) = module.model._stages.values()
    groups = [group for unit in stage.sharding._units for group in parameter_groups(unit)]

    def measuring(post_backward, *arguments):
        used = [p for group in groups for p in group.fsdp_params if hasattr(p, "_unsharded_param")]
        whole = [g for p in used for g in (p.unsharded_accumulated_grad, p.unsharded_param.grad) if g is not None]
        held.append(sum(gradient.nbytes for gradient in whole))
        post_backward(*arguments)

    for group in groups:
        group.post_backward = functools.partial(measuring, group.post_backward)
    with torch.profiler.profile() as profile:
        module.forward_backward()
    gathers = sum(event.count for event in profile.key_averages() if event.key.startswith("FSDP::all_gather_copy_out"))
    return sum(g.nbytes for g in module.model.gradients().values()), max(held), gathers / len(groups)


@pytest.mark.slow
def test_gradient_memory_falls_with_dp_under_pp_and_weights_are_gathered_once(text_data, tmp_path):
    def measured(dp, *more):
        layout = ["model.num_hidden_layers=10", "parallel.pp=2", f"parallel.dp={dp}", f"train.global_batch={2 * dp}"]
        config = quick(tmp_path, text_data, *layout, *(f"parallel.{setting}" for setting in more))
        return on_ranks(world_size(config), gradient_memory, config)[0]

    half, whole, gathers = measured(2, "sharding=zero1")
    assert (half, gathers) == (pytest.approx(whole / 2, rel=0.02), 1)
    for dp, schedule in ((2, "zero_bubble"), (4, "1f1b")):
        shards, unsharded, gathers = measured(dp, f"schedule={schedule}")
        assert (shards, gathers) == (pytest.approx(whole / dp, rel=0.02), 1)
        assert unsharded < whole / 4  # One of the stage's five layers.
    assert measured(2, "sharding=zero3")[2] > 2

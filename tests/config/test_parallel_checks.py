import pytest

from k3train import load_config
from k3train.config.flops import head_flops, layer_flops
from k3train.config.parallel_checks import check_layout, fit_to_ranks
from k3train.config.pipeline_split import stage_layers


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.dp=3", r"train.global_batch=8 does not divide by parallel.dp \* train.micro_batch.*fit: 6, 9"),
        ("train.micro_batch=3", "train.global_batch=8 .*train.micro_batch"),
        ("parallel.tp=3", "parallel.tp=3 does not divide model.kda_num_heads=4.*fit: 2, 4"),
        ("parallel.dp=8 parallel.ep=6", "parallel.ep=6 .*8 experts.*fit: 4, 8"),
        ("parallel.ep=2", r"dp\*tp\*cp=1 \(parallel.dp=2 would do\)"),
        ("parallel.pp=9", "parallel.pp=9 is more than the model's 8 layers.*fit: 8"),
        ("parallel.pp=4 parallel.virtual_stages=3", "12 stages.*fit: 2"),
        ("parallel.virtual_stages=2", "needs parallel.pp=2"),
        ("parallel.cp=3", "data.seq_len=64 is not a multiple.*fit: 60, 66"),
        ("parallel.cp=8 parallel.context_attention=ulysses", "parallel.cp=8 .*latent does not.*fit: 4"),
        ("parallel.pp=2 parallel.stage_layers=[3,3]", "add up to the model's 8 layers"),
        ("parallel.pp=2 parallel.virtual_stages=2 train.global_batch=5", "5 micro-batches.*fit: 4, 6"),
        ("parallel.dp=2 parallel.replicas=4", "parallel.replicas=4 does not divide"),
        ("parallel.dp=2 stages=[{steps:\t1},{steps:\t1,global_batch:\t3}]", "stages.1.global_batch=3"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_nearest_that_can(overrides, message):
    with pytest.raises(ValueError, match=message):
        check_layout(load_config("tiny", overrides.split(" ")))


def test_dp_follows_from_the_ranks():
    assert fit_to_ranks(load_config("tiny", ["parallel.tp=2"]), 8, "srun").parallel.dp == 4
    with pytest.raises(ValueError, match=r"parallel.dp=2 needs 2 ranks, but srun gives 8"):
        fit_to_ranks(load_config("tiny", ["parallel.dp=2"]), 8, "srun")


@pytest.mark.parametrize("stages", [8, 16, 31])
def test_the_93_layers_are_split_by_cost(stages):
    config = load_config("k3-pretrain", ["data.sources=[x]", f"parallel.pp={stages}"])
    ranges = stage_layers(config)
    costs = layer_flops(config.model, 4096)
    assert [layer for layers in ranges for layer in layers] == list(range(93))
    totals = [sum(costs[layer] for layer in layers) for layers in ranges]
    totals[-1] += head_flops(config.model, 4096)
    assert max(totals) - min(totals) < 1.5 * max(costs)

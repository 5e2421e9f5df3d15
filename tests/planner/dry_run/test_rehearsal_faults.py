"""A rehearsal finds planted faults, and says where they are."""

import numpy as np
import pytest
import torch

from k3train.model.moe import Experts
from k3train.parallel import parallelize
from k3train.parallel.group import Group
from k3train.parallel.pipeline.executor import PipelineExecutor
from k3train.planner.dry_run.fake_tensors import FakeTensors
from k3train.planner.dry_run.measuring_mode import MeasuringMode
from k3train.planner.dry_run.options import RehearsalFault
from k3train.planner.dry_run.shard_check import writers
from tests.support.rehearsing import configured, rehearsed


def experts_too_wide():
    feed_forward = Experts.feed_forward

    def wrongly(experts, x, weights, counts, w1, w2, w3):
        return feed_forward(experts, x, weights, counts, w1, torch.nn.functional.pad(w2, (0, 8)), w3)

    Experts.feed_forward = wrongly


def sends_in_another_type():
    send = PipelineExecutor._send
    PipelineExecutor._send = lambda run, stage, tensors: send(run, stage, [x.bfloat16() for x in tensors])


def one_rank_has_the_wrong_box():
    slices_of = parallelize.slices_of

    def wrongly(shape, cuts, mesh):
        boxes = slices_of(shape, cuts, mesh).copy()
        boxes[1, 0] -= shape == (256, 64)
        return boxes

    parallelize.slices_of = wrongly


def a_layer_on_no_stage():
    parallelize.stage_layers = lambda config: [range(2), range(3, 4)]


def an_exchange_leaves_a_row_out():
    begin = Group.begin_all_to_all
    Group.begin_all_to_all = lambda group, x, send, receive: begin(group, x, [send[0] - 1, *send[1:]], receive)


def weights_freed_too_soon():
    forward = Experts.forward

    def wrongly(experts, *arguments):
        experts.w1.untyped_storage().resize_(0)
        return forward(experts, *arguments)

    Experts.forward = wrongly


IN_THE_EXPERTS = r"pipeline rank 0 of 1, stage 0, in the forward pass of layers\.1\.block_sparse_moe\.experts "


@pytest.mark.parametrize(
    ("plant", "layout", "message"),
    [
        (
            experts_too_wide,
            "",
            IN_THE_EXPERTS + r"\(k3train/kernels/reference/grouped_linear.py:\d+\): cannot multiply \[64, ",
        ),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (weights_freed_too_soon, "", IN_THE_EXPERTS + ".* whose memory has been freed"),
                (
                    an_exchange_leaves_a_row_out,
                    "dp=2 ep=2",
                    r"_moe .* cannot split 51 input rows as \[25, ",
                ),
                (one_rank_has_the_wrong_box, "dp=4", r"in the checkpoint: 2 of .* hold embed_tokens.weight\[63, 0\]"),
                (a_layer_on_no_stage, "pp=2 model.attn_res_block_size=4", r"no pipeline stage has layers\.2\."),
                (
                    sends_in_another_type,
                    "pp=2",
                    r"stage 0 sends . of bfloat16 \[1, 32, 64\] forward, but stage 1 waits for . of float32",
                ),
            ]
        ),
    ],
)
def test_a_planted_fault_is_found(plant, layout, message):
    with pytest.raises(RehearsalFault, match=message):
        rehearsed(configured(layout), plant)


def a_loss_in_one_chunk():
    from k3train.kernels.triton import loss

    loss._CHUNK_ROWS = 1 << 20


@pytest.mark.slow
def test_a_grid_that_cuda_would_refuse_is_found():
    with pytest.raises(RehearsalFault, match=r"lm_head .* _into_gradient needs a grid of \[1, 65536\]"):
        rehearsed(configured("data.seq_len=32768 train.micro_batch=2"), a_loss_in_one_chunk, gpu=True, forms="triton")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(0, 4), (3, 7), (7, 8)], r"2 of the ranks' pieces hold w\[3, 0\]"),
        ([(0, 3), (4, 8)], r"0 of the ranks' pieces hold w\[3, 0\]"),
        ([(0, 4), (4, 6)], r"shape \[6, 2\], not \[8, 2\]"),
    ],
)
def test_pieces_must_hold_each_value_once(rows, message):
    def boxes(rows):
        return np.array([[ends, (0, 2)] for ends in rows])

    assert writers("w", boxes([(0, 4), (0, 4), (4, 8), (8, 8)]), (8, 2)).tolist() == [0, 2]
    with pytest.raises(ValueError, match=message):
        writers("w", boxes(rows), (8, 2))


def test_fake_tensors_take_no_memory_and_counts_stay_real():
    with MeasuringMode(torch.device("cpu"), FakeTensors()) as meter:
        huge = torch.ones(1 << 18, 1 << 18)
        assert (huge @ huge[:, :3]).add_(1).shape == (1 << 18, 3) and huge[5, 5].item() == 0
        assert torch.arange(5).cumsum(0).tolist() == [0, 1, 3, 6, 10]
        with pytest.raises(RuntimeError, match="takes one dtype"):
            huge @ huge.bfloat16()
    assert meter.device.peak >= 4 << 36

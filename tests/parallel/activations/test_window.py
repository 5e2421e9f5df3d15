"""When offloaded activations leave the device and come back, and the pages in which the host holds them."""

import pytest
import torch

from k3train.parallel.activations import offload, storage
from k3train.parallel.activations.storage import OffloadedStorage
from k3train.parallel.activations.window import OffloadWindow
from tests.support.ranks import new_module, on_ranks
from tests.support.training import quick


class Logged:
    def __init__(self, name, log):
        self.name = name
        self.log = log

    def leave_device(self):
        self.log.append(f"{self.name} leaves")

    def prefetch(self):
        self.log.append(f"{self.name} returns")


def forward(window, names, log):
    """Runs a pass with a sublayer for each name. "-" offloads nothing. Returns each name's sublayer and storage."""
    window.begin_forward()
    made = {}
    for name in names:
        sublayer = window.next_sublayer()
        if name != "-":
            made[name] = (sublayer, Logged(name, log))
            sublayer.add_leaving(made[name][1])
            sublayer.add_needed(made[name][1])
    return made


def test_the_newest_sublayers_stay_on_the_device_from_one_pass_into_the_next():
    log = []
    window = OffloadWindow(3)
    held = [forward(window, "ab-c", log)]
    assert log == []
    held.append(forward(window, "-de", log))
    assert log == ["a leaves", "b leaves"]


def test_prefetches_run_the_windows_depth_ahead_and_into_the_next_backward_pass():
    log = []
    window = OffloadWindow(2)
    first = forward(window, "a-bc", log)
    second = forward(window, "de-", log)
    log.clear()
    window.begin_backward(first["c"][0], following=window.newest)
    assert log == ["c returns", "b returns"]
    first["b"][0].begin_backward()
    first["b"][0].begin_backward()
    assert log[2:] == ["a returns"]
    first["a"][0].begin_backward()
    assert log[3:] == [f"{second['e'][1].name} returns"]


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("length", [0, 100, 1024, 5000])
def test_pages_bring_back_what_left(length, rounded, monkeypatch):
    monkeypatch.setattr(offload, "PAGE_BYTES", 1024)
    x = torch.randint(-8, 8, (length,)).float()  # FP8 holds these exactly.
    saved = OffloadedStorage(x.clone(), rounded=rounded)
    saved.offload()
    assert max(page.nbytes for pages in saved._on_host for page in pages) <= 1024
    saved.leave_device()
    assert not saved._parts
    saved.restore()
    assert saved.flat.equal(x)


def test_what_has_not_left_the_device_is_not_copied_back():
    x = torch.randn(64)
    saved = OffloadedStorage(x, rounded=False)
    saved.offload()
    saved.prefetch()
    saved.leave_device()
    saved.restore()
    assert saved.flat is x


def copies_begun_late(config):
    """Returns how many storages were copied back to the device, and how many only in the pass that needed them."""
    module = new_module(config)
    module.start()
    window = module.model._window
    passes = []
    begun_in = {}
    late = []
    begin_backward = window.begin_backward
    to_device = storage.to_device
    finish = offload.InFlightCopies.finish

    def counting_passes(*arguments):
        passes.append(None)
        begin_backward(*arguments)

    def noting_the_pass(*arguments):
        copies = to_device(*arguments)
        begun_in[id(copies)] = len(passes)
        return copies

    def noting_the_use(copies):
        late.append(begun_in[id(copies)] == len(passes))
        return finish(copies)

    window.begin_backward = counting_passes
    storage.to_device = noting_the_pass
    offload.InFlightCopies.finish = noting_the_use
    module.forward_backward()
    return len(late), sum(late)


def test_a_window_as_deep_as_a_stage_fetches_during_the_pass_before(text_data, tmp_path):
    settings = ["model.num_hidden_layers=4", "parallel.pp=2", "parallel.virtual_stages=2", "train.micro_batch=1"]
    settings += ["train.global_batch=6", "parallel.schedule=overlapped", "memory.activations=offload"]
    late = {}
    for depth in (1, 5):
        config = quick(tmp_path, text_data, *settings, f"memory.offload_window={depth}")
        copied, late[depth] = on_ranks(2, copies_begun_late, config)[0]
        assert copied > 50
    assert late[5] < late[1] / 5

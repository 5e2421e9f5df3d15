import math
from types import SimpleNamespace

import torch

from k3train.monitoring.event_text import event_line
from k3train.orchestrator.callbacks.system_stats import SystemStatsCallback
from k3train.rundir import RunDir
from k3train.rundir.reporter import RankReporter


def test_a_run_says_once_that_nvml_cannot_be_read(tmp_path, capsys):
    run = RunDir(tmp_path)
    run.create()
    absent = torch.device("cuda", 99)
    for rank in (0, 1):
        trainer = SimpleNamespace(rank=rank, device=absent, reporter=RankReporter(run, 1))
        callback = SystemStatsCallback()
        for read in (torch.cuda.utilization, torch.cuda.temperature) * 2:
            assert callback._read_sensor(trainer, read) == -math.inf
    (event,) = run.events.entries()
    assert event_line(event).startswith("warning: NVML cannot be read")
    assert capsys.readouterr().err.count("NVML cannot be read") == 1

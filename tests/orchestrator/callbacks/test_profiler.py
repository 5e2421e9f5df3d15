import gzip
import json
from collections import Counter

from k3train.rundir import RunDir
from k3train.rundir.profiles import ProfileRequest, request_profile
from tests.support.commands import events
from tests.support.training import quick, run_loop


def test_a_trace_of_the_overlapped_schedule_has_every_forward_pass(text_data, tmp_path):
    run = RunDir(tmp_path / "run")
    run.create()
    request_profile(run, ProfileRequest("a", 1, [0]))
    settings = ["parallel.schedule=overlapped", "train.steps=2", "train.global_batch=3", "train.micro_batch=1"]
    run_loop(quick(run.path, text_data, *settings))
    (event,) = events(run.path, "profile")
    traced = json.loads(gzip.decompress((run.path / event["files"][0]).read_bytes()))["traceEvents"]
    threads = Counter(each["tid"] for each in traced if each["name"] == "LinearCrossEntropy")
    (main,) = {each["tid"] for each in traced if each["name"] == "LinearCrossEntropyBackward"}
    assert not event["errors"] and [count for thread, count in threads.items() if thread != main] == [2]

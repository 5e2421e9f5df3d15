"""The script that profiles a traced step."""

import pytest

from scripts import trace


@pytest.mark.slow
def test_a_saved_trace_is_priced_again(tmp_path, capsys):
    file = str(tmp_path / "step.pkl")
    layout = ["parallel.pp=2", "parallel.schedule=overlapped", "model.num_hidden_layers=2", "train.global_batch=6"]
    trace.main(["tiny", *layout, "--save", file])
    _, first = capsys.readouterr().out.split("\n", 1)
    assert "an MFU of" in first and "Busy seconds by stage" in first and "kernels/reference/" in first
    trace.main(["--load", file])
    assert capsys.readouterr().out == first
    trace.main(["--load", file, "--gpu", "b200", "--timeline", "forward+backward"])
    assert "pp send_receive" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="no slot of this schedule has the passes backward_weights"):
        trace.main(["--load", file, "--timeline", "backward_weights"])


def test_it_needs_a_config_or_a_trace(tmp_path, capsys):
    with pytest.raises(SystemExit):
        trace.main([])
    assert "give either a config or --load" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="No such file"):
        trace.main(["--load", str(tmp_path / "missing.pkl")])

"""A config that would take minutes or gigabytes to read is refused before that work begins."""

import time

import pytest

from k3train import load_config


def doubling(form):
    levels = [f"    a{n}: {form.replace('BELOW', f'a{n - 1}')}" for n in range(1, 31)]
    return "\n".join(["extends: tiny", "judge:", "  options:", "    a0: x", *levels, ""])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (doubling('"${judge.options.BELOW}${judge.options.BELOW}"'), "expand to more"),
        (doubling('"${.BELOW}${ .BELOW }"'), "expand to more"),
        (doubling('["${..BELOW}", "${judge[options][BELOW]}"]'), "expand to more|too deeply"),
        (doubling('{l: "${..BELOW}", r: "${..BELOW}"}'), "expand to more|too deeply"),
        (doubling('"${oc.env:K3_UNSET,${.BELOW}${.BELOW}}"'), "expand to more"),
        (doubling('"${oc.select:judge.options.BELOW}${oc.select:judge.options.BELOW}"'), "cannot use"),
        (doubling('"${.${oc.env:K3_UNSET,BELOW}}${.${oc.env:K3_UNSET,BELOW}}"'), "cannot use"),
        ("extends: tiny\nrun.name: ${oc.decode:a}", "run.name .* cannot use"),
        ("extends: tiny\nrun.name: " + "${oc.env:A," * 5000 + "}" * 5000, "cannot use"),
        ("extends: tiny\njudge.options: {a: '${.b}', b: '${.a}'}", "circle"),
        ("extends: tiny\nstages: " + "[" * 200_000, "too deep|nesting depth"),
        ("extends: tiny\njudge.options.a: [&a " + "x" * 100_000 + ", *a" * 50_000 + "]", "too large"),
    ],
    ids=range(12),
)
def test_a_config_that_multiplies_is_refused_at_once(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    began = time.process_time()
    with pytest.raises(ValueError, match=message):
        load_config(tmp_path / "a.yaml")
    assert time.process_time() - began < 2


def test_a_large_file_is_not_read(tmp_path):
    with open(tmp_path / "corpus.jsonl", "wb") as file:
        file.truncate(2 << 30)
    with pytest.raises(ValueError, match="larger than the limit of 16 MiB"):
        load_config(tmp_path / "corpus.jsonl")


def test_a_mixture_of_many_sources_may_name_a_variable_in_each(monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    sources = ",".join(f"'${{oc.env:DATA}}/{n}'" for n in range(6000))
    assert load_config("tiny", [f"data.sources=[{sources}]"]).data.sources[-1].path == "/data/5999"

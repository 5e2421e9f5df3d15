"""Exports a run, as a user would."""

from k3train.checkpoint.export import Export
from k3train.checkpoint.store.catalog import choose
from k3train.storage import locate


def export(run, out, packed=False):
    Export(choose(str(run), None), packed=packed).write(locate(out))
    return out

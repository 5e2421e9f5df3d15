"""Datasets, tokenizers and the data loader.

- `prepare` turns a corpus into a dataset, whose format `manifest` describes, and which `zarr_io` and `dataset` read.
- `state` and `sampler` compute which tokens belong to any step; `loader` reads them into a `batch`.
- `chat` has K3's chat format, and packs conversations into rows.
- `sources` and `repeats` check a config's data before a run starts.

Nothing here imports torch.
"""

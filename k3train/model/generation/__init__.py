"""Text generation with K3's caches: KDA's fixed-size state and convolution history, and MLA's latents.

`generate.py` is the one-call interface to `generator.Generator`, which does continuous batching.
"""

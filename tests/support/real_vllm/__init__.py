"""Runs a tiny K3 in the real vLLM, whose own K3 needs a GPU. These modules run in vLLM's environment, .venv/vllm.

    .venv/vllm/bin/python -m tests.support.real_vllm serve FOLDER [vLLM's flags]

vLLM's HTTP server, scheduler, prefix cache, sampler, file reader and adapter loader are the real ones. The model's
arithmetic is k3train's.
"""

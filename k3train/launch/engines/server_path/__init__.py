"""The folder that goes on an engine's PYTHONPATH. Its modules run in vLLM's environment, and import no k3train."""

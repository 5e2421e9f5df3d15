"""A stand-in for vLLM's server, which runs a tiny K3. The contract tests hold it to the real server.

    python -m tests.support.vllm_stand_in serve FOLDER [vLLM's flags]

It ignores the flags that it does not know. `tests.support.engines` starts it for a test.
"""

"""Other launch settings for the Triton kernels that take the most time. A run times them once, as it starts.

The defaults are beside each kernel. An *alternative* overrides some of them for one kernel, and is tried as a backend
of its own, such as ``triton+forward.128_keys``. The best alternatives of several kernels are then joined in one name,
such as ``triton+forward.128_keys+keys.4_stages``. Runs store these names, so a name must keep its meaning.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

Launch = Mapping[str, Mapping[str, int]]  # For each kernel of an operator, the settings that replace its defaults.
DEFAULTS: Launch = MappingProxyType({})

# For each operator, its alternatives by name. A name is a kernel, a dot and a label.
ALTERNATIVES: dict[str, dict[str, dict[str, int]]] = {
    "attention": {
        "forward.128_keys": {"keys": 128, "stages": 2},
        "forward.64_queries": {"queries": 64, "warps": 4, "stages": 2},
        "queries.2_stages": {"stages": 2},
        "keys.2_stages": {"stages": 2},
        "keys.4_stages": {"stages": 4},
    },
    "kda": {
        "scan.128_values": {"values": 128},
        "scan.64_values": {"values": 64},
        "scan.32_values": {"values": 32},
        "prepare.16_channels": {"BD": 16},
        "prepare.8_warps": {"BD": 64, "num_warps": 8},
        "gradients.64_values": {"BV": 64},
    },
    "weight_gradient": {
        "product.3_stages": {"num_stages": 3},
        "product.256_outputs": {"OUTPUTS": 256, "INPUTS": 128},
        "product.128_inputs": {"INPUTS": 128, "num_warps": 4, "num_stages": 3},
    },
}


def split_backend(backend: str) -> tuple[str, list[str]]:
    """Splits a name such as ``triton+scan.64_values`` into the plain backend and its alternatives."""
    plain, *alternatives = backend.split("+")
    return plain, alternatives


def with_alternatives(alternatives: list[str]) -> str:
    """Returns the name of the Triton backend with these alternatives."""
    return "+".join(["triton", *alternatives])


def trials_behind(backend: str) -> set[str]:
    """Returns the backends whose trials must have passed for `backend` to be used."""
    plain, alternatives = split_backend(backend)
    return {plain, *(with_alternatives([name]) for name in alternatives)}


def kernel_of(alternative: str) -> str:
    return alternative.partition(".")[0]


def launch_of(operator: str, alternatives: list[str]) -> Launch:
    """Returns the settings that these alternatives stand for. An unknown one is a `KeyError`."""
    return {kernel_of(name): ALTERNATIVES[operator][name] for name in alternatives}

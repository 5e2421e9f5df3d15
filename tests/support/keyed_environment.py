"""An environment that works only with the right keys, which it knows by their digests."""

import hashlib

from k3train import Environment, Problem


def digest(*keys):
    return hashlib.sha256(" ".join(keys).encode()).hexdigest()


class Keyed(Environment):
    def __init__(self, literal: str, variable: str, indirect: str, expected: str):
        if digest(literal, variable, indirect) != expected:
            raise RuntimeError(f"the service refuses {literal} and {variable}")

    def __len__(self):
        return 16

    def start(self, index):
        self.state = {"length": 0}
        return Problem(f"{index}:", max_turns=1)

    def step(self, reply):
        self.state["length"] = len(reply.get("content") or "")

    def verify(self):
        return float(self.state["length"] % 2)

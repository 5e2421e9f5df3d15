"""Environments for tests of the rollouts. Their workers import this, so it has no torch."""

import os
import time

from k3train import Environment, Problem


class Talk(Environment):
    """Up to four turns, with a reward that depends on all of them. `trouble` strikes every third problem."""

    def __init__(self, trouble: str = "", size: int = 60, worth: float = 1, bonus: float = 0):
        self._trouble = trouble
        self._size = size
        self._bonus = bonus
        self._worth = float(os.environ.get("TALK_WORTH", worth))

    def __len__(self):
        return self._size

    def start(self, index):
        self.state = {"index": index, "heard": 0, "left": 1 + index % 4}
        prompt = [{"role": "user", "content": "?" * (1 + index % 3) + str(index)}]
        return Problem(prompt, id=str(index), reference_length=10)

    def step(self, reply):
        self.state["heard"] += sum(reply["content"].encode())
        if self._trouble == "always" or (self._trouble and self.state["index"] % 3 == 0 and self.state["heard"] % 2):
            if self._trouble == "hang":
                time.sleep(600)
            if self._trouble == "exit":
                os._exit(3)
            raise KeyError("no such room")
        self.state["left"] -= 1
        return f"heard {self.state['heard']}" if self.state["left"] else None

    def verify(self):
        return self.state["heard"] % 7 / 6 * self._worth + self._bonus

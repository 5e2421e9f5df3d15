"""An environment whose verifier returns named parts."""

from tests.support.worlds import Talk


class PartedTalk(Talk):
    """Every episode has the part ``heard``, and those of odd problems also have ``odd``."""

    def verify(self):
        return {"heard": super().verify(), "odd": 0.25 if self.state["index"] % 2 else None}

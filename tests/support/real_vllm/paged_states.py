"""Keeps k3train's caches by vLLM's block numbers, so that vLLM's scheduler decides what is reused."""

from dataclasses import dataclass

import torch

from tests.support.vllm_stand_in.model import new_cache


@dataclass(eq=False)
class Chunk:
    """The tokens of one request that a pass has still to read. `row` is the index of the first in vLLM's batch."""

    model: object
    ids: list
    position: int
    blocks: list
    row: int


class PagedStates:
    """Has, for each of vLLM's blocks, the cache of a sequence up to that block's last token.

    That of a full block is a copy on the side, since any number of sequences may go on from it. As in vLLM's own
    cache, new weights do not change it.
    """

    def __init__(self, model, block_size):
        self.cache = new_cache(model)
        self._block_size = block_size
        self._full = {}
        self._partial = {}

    def read(self, chunks, logits):
        """Writes the logits of all chunks' tokens into `logits`. Each round reads up to the end of a block."""
        size = self._block_size
        while chunks:
            # A request may go on from a block that another one fills in this same pass.
            unwritten = {block for each in chunks for block in each.blocks[each.position // size :]}
            ready = [each for each in chunks if self._full_block_before(each) not in unwritten]
            for model in {each.model for each in ready}:
                self._advance(model, [each for each in ready if each.model is model], logits)
            chunks = [each for each in chunks if each.ids]

    def _full_block_before(self, chunk):
        index, offset = divmod(chunk.position, self._block_size)
        return chunk.blocks[index - 1] if index and not offset else None

    def _advance(self, model, chunks, logits):
        size = self._block_size
        blocks = [chunk.blocks[chunk.position // size] for chunk in chunks]
        slots = list(map(self._take, chunks, blocks))
        counts = [min(len(chunk.ids), size - chunk.position % size) for chunk in chunks]
        outputs = model.read({slot: chunk.ids[:n] for slot, chunk, n in zip(slots, chunks, counts, strict=True)})
        rows = [chunk.row + index for chunk, count in zip(chunks, counts, strict=True) for index in range(count)]
        logits[rows] = model.logits(torch.cat([outputs[slot][0] for slot in slots]))
        for chunk, block, slot, count in zip(chunks, blocks, slots, counts, strict=True):
            chunk.ids = chunk.ids[count:]
            chunk.position += count
            chunk.row += count
            if chunk.position % size:
                self._partial[block] = slot
            else:
                self._full[block] = self.cache.read(slot)
                self.cache.close(slot)

    def _take(self, chunk, block):
        """Returns a cache slot that holds what precedes the chunk, whose next token is in `block`."""
        slot = self._partial.pop(block, None)
        if chunk.position % self._block_size:
            return slot
        if slot:  # That of a request that has ended.
            self.cache.close(slot)
        if chunk.position == 0:
            return self.cache.open()
        return self.cache.restore(self._full[self._full_block_before(chunk)], chunk.position)

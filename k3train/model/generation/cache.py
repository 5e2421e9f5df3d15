"""The cache for generation: what KDA and MLA remember of each sequence.

A sequence has one fixed-size slot, with every KDA layer's state and last convolution inputs, and as many pages of MLA
latents as it needs. The draft model of speculative decoding adds its own latents, which lag one token behind, and its
input feature for the last token, which comes from the backbone's hidden states.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from k3train.config import ModelConfig

PAGE = 64  # Tokens in a page of latents.
DRAFT = "mtp"  # The draft's name among the layers.
DRAFT_LATENT = f"{DRAFT}.latent"
DRAFT_FEATURE = f"{DRAFT}.feature"


@dataclass(eq=False)
class CacheSlot:
    """One sequence's entry in the cache."""

    slot: int  # Its index in the fixed-size tensors.
    pages: list[int] = field(default_factory=list)  # Its indices in the paged tensors, in order.
    length: int = 0  # The number of its tokens that the cache has seen.


class _Pool:
    """An allocator of indices into some named tensors [size, ...], which grow together. A new index holds zeros."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self._size = 0
        self._free: list[int] = []

    def take(self) -> int:
        if not self._free:
            size = self._size + max(1, self._size // 2)
            for name, old in self.tensors.items():
                self.tensors[name] = torch.cat([old, old.new_zeros(size - self._size, *old.shape[1:])])
            self._free = list(reversed(range(self._size, size)))
            self._size = size
        return self._free.pop()

    def release(self, entries: list[int]) -> None:
        for tensor in self.tensors.values():
            tensor[entries] = 0
        self._free += entries


class Cache:
    """The cached tensors of all sequences, by names such as ``3.state``, ``3.history`` and ``7.latent``."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device, *, draft: bool = False) -> None:
        heads = config.kda_num_heads
        width = config.kda_head_dim
        mla = config.mla_layers
        history_shape = (0, config.short_conv_kernel_size - 1, 3 * heads * width)
        page_shape = (0, PAGE, config.kv_lora_rank + config.qk_rope_head_dim)
        fixed = {}
        state_dtype = torch.promote_types(dtype, torch.float32)
        for layer in (layer for layer in range(config.num_hidden_layers) if layer not in mla):
            fixed[f"{layer}.state"] = torch.empty(0, heads, width, width, dtype=state_dtype, device=device)
            fixed[f"{layer}.history"] = torch.empty(history_shape, dtype=dtype, device=device)
        paged = [f"{layer}.latent" for layer in mla]
        if draft:
            paged.append(DRAFT_LATENT)
            fixed[DRAFT_FEATURE] = torch.empty(0, config.hidden_size, dtype=dtype, device=device)
        self.device = device
        self._slots = _Pool(fixed)
        self._pages = _Pool({name: torch.empty(page_shape, dtype=dtype, device=device) for name in paged})
        self._pages.take()  # Page 0 stays zero, and pads the shorter rows of a page table.

    def __getitem__(self, name: str) -> Tensor:
        return (self._pages if name.endswith(".latent") else self._slots).tensors[name]

    def open(self) -> CacheSlot:
        """Returns an entry for a new sequence."""
        return CacheSlot(self._slots.take())

    def close(self, *entries: CacheSlot) -> None:
        """Frees the entries' slots and pages."""
        self._slots.release([entry.slot for entry in entries])
        self._pages.release([page for entry in entries for page in entry.pages])

    def copies(self, entry: CacheSlot, count: int) -> list[CacheSlot]:
        """Returns `count` new entries that have seen the same tokens as `entry`."""
        copies_made = [
            CacheSlot(self._slots.take(), [self._pages.take() for _ in entry.pages], entry.length) for _ in range(count)
        ]
        for tensor in self._slots.tensors.values():
            tensor[[copy.slot for copy in copies_made]] = tensor[entry.slot].clone()
        for tensor in self._pages.tensors.values():
            tensor[torch.tensor([copy.pages for copy in copies_made])] = tensor[entry.pages]
        return copies_made

    def make_room(self, entry: CacheSlot, tokens: int) -> None:
        """Gives `entry` enough pages for `tokens` more."""
        while len(entry.pages) * PAGE < entry.length + tokens:
            entry.pages.append(self._pages.take())

    def shapes(self, length: int) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of what `read` gives for a sequence of `length` tokens."""
        fixed = {name: tuple(tensor.shape[1:]) for name, tensor in self._slots.tensors.items()}
        return fixed | {name: (length, tensor.shape[2]) for name, tensor in self._pages.tensors.items()}

    def read(self, entry: CacheSlot) -> dict[str, Tensor]:
        """Returns a copy of one sequence's cache on the host."""
        found = {name: tensor[entry.slot] for name, tensor in self._slots.tensors.items()}
        found |= {name: x[entry.pages].flatten(0, 1)[: entry.length] for name, x in self._pages.tensors.items()}
        return {name: tensor.to("cpu", copy=True) for name, tensor in found.items()}

    def restore(self, saved: dict[str, Tensor], length: int) -> CacheSlot:
        """Returns a new entry that holds what `read` gave for a sequence of `length` tokens."""
        entry = self.open()
        self.make_room(entry, length)
        for name, tensor in self._slots.tensors.items():
            tensor[entry.slot] = saved[name]
        rows = CacheRows([entry], length, self.device)
        for name, tensor in self._pages.tensors.items():
            tensor.flatten(0, 1)[rows.write_indices[0]] = saved[name].to(tensor)
        entry.length = length
        return entry


class CacheRows:
    """Sequences that each advance by the same number of `tokens`, and so form a rectangular batch.

    If the tokens are `speculative`, they leave KDA's part of the cache as it is. Each KDA layer adds calls to
    `pending_commits` instead, which take the number of tokens that each row keeps and then update the cache.

    Attributes:
        slots: Each row's index in the fixed-size tensors, [rows].
        page_table: Each row's pages, [rows, pages].
        positions: The new tokens' positions in their sequences, [rows, tokens].
        write_indices: Where the new tokens' latents go in the flattened pages, [rows, tokens].
    """

    def __init__(
        self, entries: Sequence[CacheSlot], tokens: int, device: torch.device, *, speculative: bool = False
    ) -> None:
        self.shape = (len(entries), tokens)
        self.entries = entries
        self.speculative = speculative
        self.pending_commits: list[Callable[[Tensor], None]] = []
        self.longest = max(entry.length for entry in entries) + tokens
        pages = -(-self.longest // PAGE)
        page_table = torch.tensor([(entry.pages + [0] * pages)[:pages] for entry in entries], dtype=torch.long)
        positions = torch.tensor([entry.length for entry in entries])[:, None] + torch.arange(tokens)
        write_indices = page_table.gather(1, positions // PAGE) * PAGE + positions % PAGE
        slots = torch.tensor([entry.slot for entry in entries])
        self.slots = slots.to(device, non_blocking=True)
        self.page_table = page_table.to(device, non_blocking=True)
        self.positions = positions.to(device, non_blocking=True)
        self.write_indices = write_indices.to(device, non_blocking=True)

"""What the token mixers remember of each sequence.

A sequence has one slot, with every KDA layer's state and last inputs, and as many pages of MLA latents as it needs.
A draft adds its own latents, which lag one token behind, and the model's feature of the last token.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from k3train.config import ModelConfig

PAGE = 64
DRAFT = "mtp"
DRAFT_LATENT = f"{DRAFT}.latent"
DRAFT_FEATURE = f"{DRAFT}.feature"


@dataclass(eq=False)
class CacheSlot:
    """`length` counts the tokens that the cache has seen."""

    slot: int
    pages: list[int] = field(default_factory=list)
    length: int = 0


class _Pool:
    """Tensors [entries, ...] by name, which grow together. An entry is zero when it is taken."""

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

    def give_back(self, entries: list[int]) -> None:
        for tensor in self.tensors.values():
            tensor[entries] = 0
        self._free += entries


class Cache:
    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device, *, draft: bool = False) -> None:
        heads = config.kda_num_heads
        width = config.kda_head_dim
        mla = config.mla_layers
        history = 0, config.short_conv_kernel_size - 1, 3 * heads * width
        latent = 0, PAGE, config.kv_lora_rank + config.qk_rope_head_dim
        fixed = {}
        wide = torch.promote_types(dtype, torch.float32)
        for layer in (layer for layer in range(config.num_hidden_layers) if layer not in mla):
            fixed[f"{layer}.state"] = torch.empty(0, heads, width, width, dtype=wide, device=device)
            fixed[f"{layer}.history"] = torch.empty(history, dtype=dtype, device=device)
        paged = [f"{layer}.latent" for layer in mla] + [DRAFT_LATENT] * draft
        if draft:
            fixed[DRAFT_FEATURE] = torch.empty(0, config.hidden_size, dtype=dtype, device=device)
        self.device = device
        self._slots = _Pool(fixed)
        self._pages = _Pool({name: torch.empty(latent, dtype=dtype, device=device) for name in paged})
        self._pages.take()  # Page 0 stays zero, and pads the shorter rows of a table.

    def __getitem__(self, name: str) -> Tensor:
        return (self._pages if name.endswith(".latent") else self._slots).tensors[name]

    def open(self) -> CacheSlot:
        return CacheSlot(self._slots.take())

    def close(self, *places: CacheSlot) -> None:
        self._slots.give_back([place.slot for place in places])
        self._pages.give_back([page for place in places for page in place.pages])

    def copies(self, place: CacheSlot, count: int) -> list[CacheSlot]:
        """More sequences that have seen the same tokens."""
        made = [
            CacheSlot(self._slots.take(), [self._pages.take() for _ in place.pages], place.length) for _ in range(count)
        ]
        for tensor in self._slots.tensors.values():
            tensor[[copy.slot for copy in made]] = tensor[place.slot].clone()
        for tensor in self._pages.tensors.values():
            tensor[torch.tensor([copy.pages for copy in made])] = tensor[place.pages]
        return made

    def make_room(self, place: CacheSlot, tokens: int) -> None:
        while len(place.pages) * PAGE < place.length + tokens:
            place.pages.append(self._pages.take())

    def shapes(self, length: int) -> dict[str, tuple[int, ...]]:
        """Of what `read` gives after that many tokens."""
        fixed = {name: tuple(tensor.shape[1:]) for name, tensor in self._slots.tensors.items()}
        return fixed | {name: (length, tensor.shape[2]) for name, tensor in self._pages.tensors.items()}

    def read(self, place: CacheSlot) -> dict[str, Tensor]:
        """A copy on the host."""
        found = {name: tensor[place.slot] for name, tensor in self._slots.tensors.items()}
        found |= {name: x[place.pages].flatten(0, 1)[: place.length] for name, x in self._pages.tensors.items()}
        return {name: tensor.to("cpu", copy=True) for name, tensor in found.items()}

    def restore(self, saved: dict[str, Tensor], length: int) -> CacheSlot:
        place = self.open()
        self.make_room(place, length)
        for name, tensor in self._slots.tensors.items():
            tensor[place.slot] = saved[name]
        rows = CacheRows([place], length, self.device)
        for name, tensor in self._pages.tensors.items():
            tensor.flatten(0, 1)[rows.writes[0]] = saved[name].to(tensor)
        place.length = length
        return place


class CacheRows:
    """Sequences that each go on by the same number of tokens, and so make a plain batch.

    Tokens `on_trial` leave KDA's part of the cache as it is. Each layer adds calls to `pending` instead, which take
    the number of tokens that each row keeps.
    """

    def __init__(
        self, places: Sequence[CacheSlot], tokens: int, device: torch.device, *, on_trial: bool = False
    ) -> None:
        self.shape = (len(places), tokens)
        self.places = places
        self.on_trial = on_trial
        self.pending: list[Callable[[Tensor], None]] = []
        self.longest = max(place.length for place in places) + tokens
        pages = -(-self.longest // PAGE)
        table = torch.tensor([(place.pages + [0] * pages)[:pages] for place in places], dtype=torch.long)
        positions = torch.tensor([place.length for place in places])[:, None] + torch.arange(tokens)
        writes = table.gather(1, positions // PAGE) * PAGE + positions % PAGE
        slots = torch.tensor([place.slot for place in places])
        self.slots, self.table, self.positions, self.writes = (
            x.to(device, non_blocking=True) for x in (slots, table, positions, writes)
        )

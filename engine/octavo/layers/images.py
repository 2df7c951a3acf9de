"""What images change in a step: embeddings, rotary positions, and who sees whom."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.kv_cache.storage import Pages

_KEYS_AT_ONCE = 1024


@dataclass(frozen=True)
class Mrope:
    """Multimodal RoPE: each frequency follows an image's time, its rows or its columns."""

    shifts: ClassVar[bool] = True  # An image takes only as many positions as its longer side.

    sections: tuple[int, ...]  # the number of frequencies for each of those axes
    interleaved: bool = False

    def axes(self, num_frequencies: int) -> list[int]:
        if not self.interleaved:
            return [axis for axis, count in enumerate(self.sections) for _ in range(count)]
        return [i % 3 if i < 3 * self.sections[i % 3] else 0 for i in range(num_frequencies)]

    def offsets(self, grid: tuple[int, int], start: int, number: int) -> np.ndarray:
        """[an image's tokens, axes]. It is the prompt's image `number`, and begins at `start`."""
        return np.indices((1, *grid)).reshape(3, -1).T


class XdRope(Mrope):
    """Hunyuan's: the last three axes are a token's column, its row and its image's number.

    Each row ends in one more token. A token before the rows and one after them count as text.
    """

    shifts = False

    def offsets(self, grid: tuple[int, int], start: int, number: int) -> np.ndarray:
        rows, columns = np.indices((grid[0], grid[1] + 1)).reshape(2, -1)
        places = start + 1 + np.arange(len(rows))
        offsets = np.zeros((len(rows) + 2, len(self.sections)), np.int64)
        offsets[1:-1, -3:] = np.stack([columns - places, rows - places, number - places], 1)
        return offsets


class Span(NamedTuple):
    """Tokens of one image that see each other. They reach to the image's end."""

    first_token: int  # in the step
    req_index: int
    start: int  # positions in the request
    end: int


class StepImages(NamedTuple):
    tokens: Tensor  # those of the step that belong to images
    features: Tensor  # [those, 1 + deeper layers, hidden size]
    mrope: Mrope | None
    offsets: Tensor  # [all tokens, axes]: what each axis adds to a token's position
    bidirectional: str | None  # see `Tower`, as for `filler_id`
    spans: list[Span]
    filler_id: int | None
    rotations: dict[int, tuple[Tensor, Tensor]]  # starts empty; layers share what `rotation` makes

    def filled(self, input_ids: Tensor) -> Tensor:
        if self.filler_id is None:
            return input_ids
        return input_ids.index_fill(0, self.tokens, self.filler_id)

    def embed(self, hidden: Tensor) -> None:
        hidden[self.tokens] = self.features[:, 0]

    def add_after(self, layer: int, hidden: Tensor) -> None:
        """Qwen3-VL's DeepStack gives the first layers features from within the tower."""
        if layer + 1 < self.features.size(1):
            hidden[self.tokens] += self.features[:, layer + 1]

    def rotation(self, positions: Tensor, cos_sin_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Under M-RoPE each token gets a row of its own, and its number as its position."""
        if self.mrope is None:
            return positions, cos_sin_cache
        if id(cos_sin_cache) not in self.rotations:
            device, axes = positions.device, self.mrope.axes(cos_sin_cache.size(1) // 2) * 2
            by_column = torch.tensor(axes).to(device, non_blocking=True)
            rows = positions[:, None] + self.offsets[:, by_column]
            numbers = torch.arange(len(positions), dtype=positions.dtype, device=device)
            self.rotations[id(cos_sin_cache)] = numbers, cos_sin_cache.gather(0, rows)
            # Under PDL the next kernel may read both early, so a plain launch must come between.
            rows.zero_()
        return self.rotations[id(cos_sin_cache)]

    def attend_bidirectionally(
        self,
        q: Tensor,
        out: Tensor,
        pages: Pages,
        block_table: Tensor,
        scale: float,
        kv_scales: Tensor | None,
    ) -> None:
        """Replaces the causal results of images' tokens. A window still bounds what lies behind."""
        if self.bidirectional == "all" or (self.bidirectional and pages.window):
            k_scale, v_scale = (1.0, 1.0) if kv_scales is None else kv_scales
            for span in self.spans:
                rows = slice(span.first_token, span.first_token + span.end - span.start)
                queries = q[rows].float() * (scale * k_scale)
                out[rows] = _attend(queries, pages, block_table[span.req_index], span) * v_scale


def _attend(q: Tensor, pages: Pages, blocks: Tensor, span: Span) -> Tensor:
    """A few keys at a time, so that a long context takes no more memory."""
    (_, page_size, kv_heads, _), window = pages.k_pool.shape, pages.window or span.end
    grouped = q.unflatten(1, (kv_heads, -1))
    first_seen = torch.arange(span.start, span.end, device=q.device)[:, None] - window + 1
    out, total = q.new_zeros(()), q.new_full((), -torch.inf)
    # Every query sees the last key. Starting there, no total is ever that of nothing.
    for end in range(span.end, (first := max(span.start - window + 1, 0)), -_KEYS_AT_ONCE):
        positions = torch.arange(max(end - _KEYS_AT_ONCE, first), end, device=q.device)
        slots = blocks[positions // page_size], positions % page_size
        k, v = (pool[slots].float() for pool in (pages.k_pool, pages.v_pool))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, k)
        scores.masked_fill_(positions < first_seen, -torch.inf)
        before, total = total, total.logaddexp(scores.logsumexp(-1, keepdim=True))
        weights = scores.sub_(total).exp_()
        out = out * (before - total).exp() + torch.einsum("hgqk,khd->hgqd", weights, v)
    return out.flatten(0, 1).transpose(0, 1)

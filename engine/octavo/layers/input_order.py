"""Sorts a projection's inputs, for weights that were quantized in activation order.

Such weights' groups are scattered over the inputs. They are held sorted by group, so that the
kernels find runs as in any other weight.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

from octavo.distributed.shard import Split, Width

if TYPE_CHECKING:
    from octavo.distributed.group import Group


class InputOrder:
    def __init__(self, order: Tensor, inputs: Width, group: Group | None) -> None:
        self._order, self._group, self._margins = order, group, (0, 0)
        if isinstance(inputs, Split):
            [span] = inputs.spans
            self._order, self._margins = inputs.of(order), (span.start, inputs.whole - span.stop)

    def __call__(self, x: Tensor) -> Tensor:
        if self._group:  # a rank's groups have inputs on every rank, and their widths may differ
            x = self._group.all_reduce(F.pad(x, self._margins), None)
        return x.index_select(1, self._order)

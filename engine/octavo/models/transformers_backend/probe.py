"""Finds out what each layer asks of attention, by running a few tokens through the model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionMaskInterface
from transformers.masking_utils import eager_mask

from octavo.layers.attention import AttentionOptions
from octavo.models.transformers_backend.interface import PROBED, Halves, own_values
from octavo.models.transformers_backend.refusal import Unsupported

_NUM_TOKENS = 7
# The mask has the last word on the first two, as it has in the plain model. The others are handed
# down to every layer, and do not change what attention computes.
_WITHOUT_EFFECT = {
    "sliding_window", "is_causal", "position_ids", "use_cache", "return_dict", "logits_to_keep",
}  # fmt: skip


class LayerSpec(NamedTuple):
    num_heads: int
    num_kv_heads: int
    key_dim: int
    value_dim: int
    options: AttentionOptions


def _mask_with_rule(**arguments: Any) -> Tensor:
    """A mask that a model has changed, or made for itself, lacks the rule."""
    mask = eager_mask(**arguments | {"allow_is_bidirectional_skip": False})
    mask.octavo_rule = arguments["mask_function"], mask._version
    return mask


AttentionMaskInterface.register(PROBED, _mask_with_rule)


def probe_layers(halves: Halves, max_length: int) -> list[LayerSpec]:
    """One for each call of attention, in order. A layer that is run twice has two."""
    specs: list[LayerSpec] = []
    tokens = torch.arange(_NUM_TOKENS, device=halves.module.device)
    windows: dict[Callable[..., Tensor], int] = {}

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, extra: Any) -> Tensor:
        layer = f"attention layer {len(specs)}"
        if any(x.ndim != 4 or (len(x), x.size(2)) != (1, _NUM_TOKENS) for x in (query, key, value)):
            raise Unsupported(f"{layer} does not have one query, key and value for each token")
        options = _options(layer, query, dict(extra))
        rule, version = getattr(mask, "octavo_rule", (None, None))
        if rule is None or version != mask._version:
            raise Unsupported(f"{layer} has {'no mask' if mask is None else 'a mask of its own'}")
        if rule not in windows:
            windows[rule] = _window(layer, rule, max_length, query.device)
        sizes = query.size(1), key.size(1), key.size(3), value.size(3)
        specs.append(LayerSpec(*sizes, AttentionOptions(window=windows[rule], **options)))
        return own_values(query, key, value)

    with halves.using(PROBED):
        halves.body(tokens, tokens, attend)
    if not specs:
        raise Unsupported("its layers do not use the attention interface of transformers")
    return specs


def _options(layer: str, query: Tensor, extra: dict[str, Any]) -> dict[str, Any]:
    scale, soft_cap = extra.pop("scaling", None), extra.pop("softcap", None)
    stated = [extra.pop(name, None) for name in ("s_aux", "sinks")]
    sinks = next((each for each in stated if each is not None), None)
    if sinks is not None:
        if not isinstance(sinks, torch.nn.Parameter) or sinks.numel() != query.size(1):
            raise Unsupported(f"the sinks of {layer} are not one weight for each head")
        sinks = sinks.detach().flatten()
    for name, value in extra.items():
        if name not in _WITHOUT_EFFECT and (isinstance(value, Tensor) or value):
            raise Unsupported(f"{layer} takes {name}, which paged attention lacks")
    scale = query.size(3) ** -0.5 if scale is None else float(scale)
    return {"scale": scale, "soft_cap": float(soft_cap or 0), "sinks": sinks}


def _window(layer: str, rule: Callable[..., Tensor], max_length: int, device: torch.device) -> int:
    """Reads rows of the mask from all over the context, which costs no forward pass."""
    keys = torch.arange(max_length, device=device)
    zero = keys.new_zeros(1)

    def seen_by(position: int) -> Tensor:
        return rule(zero, zero, zero + position, keys).expand(max_length)

    last = max_length - 1
    try:
        window = int(seen_by(last).sum())
    except IndexError:  # The rule looks something up for each of the probe's few tokens.
        raise Unsupported(f"the mask of {layer} depends on the tokens") from None
    for position in sorted({0, last, *(last * part // 61 for part in range(61))}):
        seen = seen_by(position)
        if seen[position + 1 :].any():
            raise Unsupported(f"{layer} lets a token see later ones")
        if not torch.equal(seen, (keys <= position) & (keys > position - window)):
            raise Unsupported(f"the mask of {layer} is neither causal nor a sliding window")
    return 0 if window == max_length else window

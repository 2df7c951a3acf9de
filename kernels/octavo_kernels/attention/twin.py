"""Paged attention in PyTorch, over each sequence's gathered keys or straight from the pools."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.attention import bags
from octavo_kernels.attention.call import Call
from octavo_kernels.attention.gathers import Gather
from octavo_kernels.fp8 import FP8


def attend(call: Call, gathers: list[Gather], latent: bool) -> None:
    q, out = call.q, call.out.zero_()
    k_scale, v_scale = (1.0, 1.0) if call.kv_scales is None else call.kv_scales.tolist()
    for gather in gathers:
        queries, scale = q[gather.tokens], call.scale * k_scale
        if gather.bags is None:
            result = _attend_gathered(queries, gather, scale, call, latent)
        else:
            listed = gather.bags()
            logits = bags.score(queries, call.k_pool, listed, scale)
            result = bags.mix(_weigh(logits, gather, call, listed.hidden), call.v_pool, listed)
        out[gather.tokens] = result.reshape(-1, *out.shape[1:])
    if v_scale != 1.0:
        out.mul_(v_scale)


def _is_plain(call: Call) -> bool:
    return not call.soft_cap and call.sinks is None and call.slopes is None


def _attend_gathered(
    queries: Tensor, gather: Gather, scale: float, call: Call, latent: bool
) -> Tensor:
    k = _read(call.k_pool, gather, queries.dtype)
    v = k[..., : call.out.size(2)] if latent else _read(call.v_pool, gather, queries.dtype)
    (num_seqs, kv_heads, num_keys, width), heads = k.shape, queries.size(1)
    if _is_plain(call) and len(queries) == num_seqs:  # a KV head's query heads stand in for queries
        queries = queries.view(num_seqs, kv_heads, -1, width)
        return F.scaled_dot_product_attention(queries, k, v, gather.visible, scale=scale)
    queries = queries.view(num_seqs, -1, heads, width).transpose(1, 2)
    if _is_plain(call) and v.size(3) == width:
        result = F.scaled_dot_product_attention(
            queries, k, v, gather.visible, scale=scale, enable_gqa=True
        )
    else:
        logits = (queries.reshape(num_seqs, kv_heads, -1, width).float() * scale) @ k.float().mT
        weights = _weigh(logits.view(num_seqs, heads, -1, num_keys), gather, call)
        result = weights.view_as(logits) @ v.float()
        result = result.view(num_seqs, heads, -1, v.size(3)).to(queries.dtype)
    return result.transpose(1, 2)


def _weigh(logits: Tensor, gather: Gather, call: Call, hidden: Tensor | None = None) -> Tensor:
    """The softmax of `logits` [sequences, heads, queries, keys], which are overwritten."""
    if not _is_plain(call):
        logits = logits.float()
    if call.soft_cap:
        logits.div_(call.soft_cap).tanh_().mul_(call.soft_cap)
    if call.slopes is not None and gather.distances is not None:
        logits -= call.slopes[:, None, None] * gather.distances
    if hidden is not None:  # the same as the mask, and quicker
        logits.view(-1).index_fill_(0, hidden, -torch.inf)
    elif gather.visible is not None:
        logits.masked_fill_(~gather.visible, -torch.inf)
    if call.sinks is None:
        return logits.softmax(3)
    log_total = logits.logsumexp(3, keepdim=True).logaddexp(call.sinks[:, None, None])
    return logits.sub_(log_total).exp_()


def _read(pool: Tensor, gather: Gather, dtype: torch.dtype) -> Tensor:
    """The pool's rows, as [sequences, KV heads, keys, width]."""
    num_pages, page_size, kv_heads, width = pool.shape
    codes, row = pool.view(torch.uint8) if pool.dtype == FP8 else pool, kv_heads * width
    has_dense_slots = pool.stride()[1:] == (row, width, 1)
    if has_dense_slots and pool.stride(0) % row == 0:  # then one quick lookup serves
        page_rows = pool.stride(0) // row
        flat = codes.as_strided(((num_pages - 1) * page_rows + page_size, row), (row, 1))
        slots = gather.offsets.add(gather.pages, alpha=page_rows)
        rows = F.embedding(slots, flat).unflatten(2, (kv_heads, width))
    else:
        rows = codes[gather.pages, gather.offsets]
    return (rows.view(FP8).to(dtype) if pool.dtype == FP8 else rows).transpose(1, 2)

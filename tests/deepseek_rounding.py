"""Makes transformers' DeepSeek models round what the engine's switches round."""

import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4
from transformers.models.deepseek_v32 import modeling_deepseek_v32

from octavo_kernels import packed_row_bytes, round_for_indexer, store_rows, unpack_rows


def round_as_the_engine(monkeypatch, config, options):
    """Of V3.2's switches, only the FP8 cache."""
    if config.model_type == "deepseek_v4":
        _round_v4(monkeypatch, config, options)
    elif options:
        assert options == {"kv_cache_dtype": "fp8"}
        _round_v32(monkeypatch)


def _round_v4(monkeypatch, config, options):
    rotate = modeling_deepseek_v4.apply_rotary_pos_emb

    def rotate_and_round(*args, **kwargs):
        x = rotate(*args, **kwargs)
        rows = x.reshape(-1, x.size(3)).contiguous()
        if "indexer_dtype" in options and x.size(3) == config.index_head_dim:
            return round_for_indexer(rows).view(x.shape)
        if "kv_cache_dtype" in options and (x.size(1), x.size(3)) == (1, config.head_dim):
            sizes = config.head_dim, config.qk_rope_head_dim, x.dtype
            pool = x.new_empty(1, len(rows), packed_row_bytes(*sizes), dtype=torch.uint8)
            slots = torch.arange(len(rows), dtype=torch.int32, device=x.device)
            store_rows(rows, pool, slots, rotated_dim=config.qk_rope_head_dim)
            return unpack_rows(pool, *sizes).view(x.shape)
        return x

    monkeypatch.setattr(modeling_deepseek_v4, "apply_rotary_pos_emb", rotate_and_round)


def _round_v32(monkeypatch):
    attention = modeling_deepseek_v32.DeepseekV32Attention
    expand = attention.expand_kv

    def round_and_expand(self, *parts):
        return expand(self, *(part.to(torch.float8_e4m3fn).to(part.dtype) for part in parts))

    monkeypatch.setattr(attention, "expand_kv", round_and_expand)

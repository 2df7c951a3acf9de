"""K2-Horizon in plain PyTorch, with every expert run on every token.

transformers has no such model. This one is registered with it, so the shared tests can use it.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutput


class K2HorizonConfig(PreTrainedConfig):
    model_type = "k2_horizon"

    def __init__(self, **fields):
        usual = {"rms_norm_eps": 1e-6, "query_key_norm": False, "tie_word_embeddings": False}
        usual |= {"rope_head_dim": fields.get("head_dim")}
        super().__init__(**usual | fields)


def projection(in_width, out_width):
    return nn.Linear(in_width, out_width, bias=False)


def at_least_float32(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


class GroupedNorm(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.weight = config, nn.Parameter(torch.ones(config.hidden_size))

    def forward(self, x):
        runs = at_least_float32(x).chunk(self.config.layernorm_num_groups, -1)
        eps = self.config.rms_norm_eps
        units = [run / (run.square().mean(-1, True) + eps).sqrt() for run in runs]
        return (torch.cat(units, -1) * self.weight).to(x.dtype)


class Router(nn.Linear):
    def __init__(self, config, count, top_k, renormalize):
        super().__init__(config.hidden_size, count, config.moe_gate_bias)
        self.config, self.top_k, self.renormalize = config, top_k, renormalize

    def forward(self, x, outputs):
        """The mixture of `outputs`, which has an entry for each expert."""
        logits = at_least_float32(x @ self.weight.T)
        is_sigmoid = self.config.router_score_func == "sigmoid"
        scores = logits.sigmoid() if is_sigmoid else logits.softmax(-1)
        merits = scores if self.bias is None else scores + self.bias
        shares = scores * F.one_hot(merits.topk(self.top_k).indices, len(outputs)).sum(-2)
        if self.renormalize:
            shares = shares / shares.sum(-1, True)
        shares = (shares * self.config.router_scaling_factor).to(x.dtype)
        return sum(shares[..., [expert]] * output for expert, output in enumerate(outputs))


class Mlp(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate_proj, self.up_proj = projection(width, inner), projection(width, inner)
        self.down_proj = projection(inner, width)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Moe(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, inner, count = config.hidden_size, config.moe_intermediate_size, config.num_experts
        self.gate = Router(config, count, config.num_experts_per_tok, config.norm_topk_prob)
        self.experts = nn.ModuleList(Mlp(width, inner) for _ in range(count))
        shared = config.num_shared_experts
        self.shared_experts = Mlp(width, inner * shared) if shared else None

    def forward(self, x):
        routed = self.gate(x, [expert(x) for expert in self.experts])
        return routed + self.shared_experts(x) if self.shared_experts else routed


class Attention(nn.Module):
    def __init__(self, config, is_sparse):
        super().__init__()
        self.config, width = config, config.hidden_size
        q_width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        self.q_proj, self.k_proj = projection(width, q_width), projection(width, kv_width)
        self.o_proj = projection(q_width, width)
        if config.attention_gate_func:
            self.gate_proj = projection(width, q_width)
        if is_sparse and (count := config.mova_num_experts):
            top_k = config.mova_num_experts_per_tok
            self.v_router = Router(config, count, top_k, renormalize=top_k > 1)
            self.v_experts = nn.ModuleList(projection(width, kv_width) for _ in range(count))
        else:
            self.v_proj = projection(width, kv_width)

    def rotated(self, heads):
        """Channel i and the one half a head later are a complex number, which turns."""
        theta, width = self.config.rope_parameters["rope_theta"], self.config.rope_head_dim
        speeds = theta ** (torch.arange(0, width, 2).double() / -width)
        angles = torch.arange(heads.size(-2))[:, None] * speeds
        pairs = torch.complex(*at_least_float32(heads).chunk(2, -1))
        pairs[..., : width // 2] *= (1j * angles).exp().to(pairs)
        return torch.cat([pairs.real, pairs.imag], -1).to(heads.dtype)

    def forward(self, x):
        if hasattr(self, "v_proj"):
            v = self.v_proj(x)
        else:
            v = self.v_router(x, [F.silu(expert(x)) for expert in self.v_experts])
        q, k, v = (
            each.unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)
            for each in (self.q_proj(x), self.k_proj(x), v)
        )
        k, v = (each.repeat_interleave(q.size(1) // k.size(1), 1) for each in (k, v))
        out = F.scaled_dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True)
        out = out.transpose(1, 2).flatten(2)
        if self.config.attention_gate_func == "silu":
            out = out * F.silu(self.gate_proj(x))
        elif self.config.attention_gate_func == "softplus":
            exponents = at_least_float32(self.gate_proj(x))
            out = out * (exponents.exp2().log1p() / math.log(2)).to(x.dtype)
        return self.o_proj(out)


class Layer(nn.Module):
    def __init__(self, config, index):
        super().__init__()
        is_sparse = config.num_experts > 0 and index not in config.mlp_only_layers
        self.input_layernorm = GroupedNorm(config)
        self.self_attn = Attention(config, is_sparse)
        self.post_attention_layernorm = GroupedNorm(config)
        self.mlp = Moe(config) if is_sparse else Mlp(config.hidden_size, config.intermediate_size)

    def forward(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Body(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.Sequential(*(Layer(config, i) for i in range(config.num_hidden_layers)))
        self.norm = GroupedNorm(config)

    def forward(self, input_ids):
        return self.norm(self.layers(self.embed_tokens(input_ids)))


class K2HorizonForCausalLM(PreTrainedModel):
    config_class = K2HorizonConfig

    def __init__(self, config):
        super().__init__(config)
        self.model, self.lm_head = Body(config), projection(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, use_cache=False):
        return CausalLMOutput(logits=self.lm_head(self.model(input_ids)))


def register():
    AutoConfig.register(K2HorizonConfig.model_type, K2HorizonConfig, exist_ok=True)
    AutoModelForCausalLM.register(K2HorizonConfig, K2HorizonForCausalLM, exist_ok=True)

"""Random LoRA adapters, written by peft, which is also their oracle."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from octavo import LoRARequest, SamplingParams
from tiny_models import logprobs_of

_UNADAPTED = ("lm_head", "embed_out", "kv_b_proj", "v_router", "v_experts")


def load_base(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def save_adapter(base, folder, seed=0, size=0.05, **settings):
    model = load_base(base)
    # In a model with experts, peft takes an MLP's names to mean theirs too.
    has_experts = any("experts" in name for name, _ in model.named_modules())
    left_out = (*_UNADAPTED, ".mlp.") if has_experts else _UNADAPTED
    if model.config.model_type == "nemotron_h":  # peft refuses a Mamba layer's out_proj.
        left_out = (*left_out, "out_proj", "up_proj", "down_proj")
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and not any(w in name for w in left_out)
    ]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        settings = {"target_modules": "|".join(names), "lora_alpha": 16} | settings
        settings["fan_in_fan_out"] = model.config.model_type == "gpt2"
        model = get_peft_model(model, LoraConfig(**settings))
        for name, tensor in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                tensor.normal_(0, size)
    model.save_pretrained(folder, save_embedding_layers=False)
    return LoRARequest(folder.name, 1, str(folder))


def oracle_for(base, request, **options):
    model = load_base(base, **options)
    return PeftModel.from_pretrained(model, request.lora_path).eval() if request else model


def generate(llm, prompts, requests, max_tokens=6):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, logprobs=3, ignore_eos=True)
    prompts = [{"prompt_token_ids": each} for each in prompts]
    return llm.generate(prompts, params, lora_request=requests, use_tqdm=False)


def errors_of(output, oracle):
    [answer] = output.outputs
    expected = logprobs_of(oracle, output.prompt_token_ids, list(answer.token_ids)).cpu()
    rows = zip(expected[-len(answer.logprobs) :], answer.logprobs, strict=True)
    return torch.tensor([abs(row[t] - x.logprob) for row, top in rows for t, x in top.items()])


def check_against_peft(base, outputs, requests):
    oracles = {each: oracle_for(base, each, attn_implementation="eager") for each in {*requests}}
    for output, request in zip(outputs, requests, strict=True):
        assert errors_of(output, oracles[request]).max() < 1e-3

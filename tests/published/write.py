"""Writes a folder here with a format's own library: `python write.py autoawq`.

A file beside the folder gets the logprobs of plain transformers in float32, with the weights as the
library itself dequantizes them. The libraries are too heavy for the test suite, and each needs an
environment of its own: AutoAWQ 0.2.9 with transformers 4.51, GPTQModel 7.7, AutoRound 0.16,
ModelOpt 0.49 and torchao 0.18.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
CONFIG = LlamaConfig(
    vocab_size=64, hidden_size=128, intermediate_size=128, num_hidden_layers=1,
    num_attention_heads=2, num_key_value_heads=1, initializer_range=0.08,
)  # fmt: skip
CALIBRATION, TOKENS = torch.randint(3, 64, (16, 64)), torch.randint(3, 64, (1, 40))
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # The libraries ask for one, but get ids.


def autoawq(plain, out):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(plain, device_map="cpu")
    settings = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    model.quantize(None, settings, calib_data=CALIBRATION.tolist(), max_calib_seq_len=64)
    model.save_quantized(out)
    return {
        name: dequantize_gemm(each.qweight, each.qzeros, each.scales.float(), 4, 64).T
        for name, each in model.model.named_modules()
        if hasattr(each, "qweight")
    }


def gptqmodel(plain, out, bits, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=bits, group_size=32, offload_to_disk=False, **settings)
    model = GPTQModel.load(plain, config)
    model.quantize([{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in CALIBRATION])
    model.save(out)
    loaded = GPTQModel.load(out, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)
    layers = {name: each for name, each in loaded.model.named_modules() if hasattr(each, "qweight")}
    for each in layers.values():
        each.scales = each.scales.float()
    return {name: each.dequantize_weight().T for name, each in layers.items()}


def auto_round(plain, out, **settings):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    rounder = AutoRound(
        plain, scheme="W4A16", group_size=32, iters=8, nsamples=16, seqlen=64, device_map="cpu",
        dataset=[each[None] for each in CALIBRATION], **settings,
    )  # fmt: skip
    [folder] = torch.utils._pytree.tree_leaves(rounder.quantize_and_save(f"{out}-parent")[1])
    shutil.copytree(folder, out)
    stored = load_file(f"{out}/model.safetensors")
    if not settings.get("sym", True):  # These are packed as AWQ's, whose layers round to float16.
        names = [key.removesuffix(".qweight") for key in stored if key.endswith(".qweight")]
        parts = {n: [stored[f"{n}.{x}"] for x in ("qweight", "qzeros", "scales")] for n in names}
        return {n: dequantize_gemm(q, z, s.float(), 4, 32).T for n, (q, z, s) in parts.items()}
    loaded = AutoModelForCausalLM.from_pretrained(out, device_map="cpu")
    return {
        name: each.float()(torch.eye(CONFIG.hidden_size)).T
        for name, each in loaded.named_modules()
        if hasattr(each, "qweight")
    }


def modelopt(plain, out, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.bfloat16)
    export_hf_checkpoint(
        mtq.quantize(model, getattr(mtq, recipe), lambda each: each(CALIBRATION)), export_dir=out
    )
    stored, weights = load_file(f"{out}/model.safetensors"), {}
    for name in (key.removesuffix(".weight_scale") for key in stored if key.endswith("t_scale")):
        if (codes := stored.get(f"{name}.weight")) is None:
            continue
        scale = stored[f"{name}.weight_scale"]
        if codes.dtype == torch.uint8:
            shape = torch.Size([len(codes), 2 * codes.size(1)])
            weights[name] = NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scale, double_scale=stored[f"{name}.weight_scale_2"], block_sizes={-1: 16}
            )
        else:
            weights[name] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    return weights


def torchao(plain, out, is_mixed):
    import torchao.quantization as ao
    from transformers import TorchAoConfig

    config = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow())
    if is_mixed:
        uneven = ao.MappingType.ASYMMETRIC
        by_module = {
            "q_proj": ao.Int8WeightOnlyConfig(),
            "k_proj": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
            "v_proj": ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor()),
            "o_proj": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), uneven),
            "gate_proj": ao.Float8WeightOnlyConfig(granularity=ao.PerTensor()),
            "up_proj": ao.Float8WeightOnlyConfig(granularity=ao.PerGroup(64)),
            "down_proj": ao.Int8DynamicActivationIntxWeightConfig(torch.int3, ao.PerGroup(64)),
        }
        config = ao.FqnToConfig({rf"re:.*\.{name}": each for name, each in by_module.items()})
    # It asks for a GPU with FP8, which only its matmul needs.
    with mock.patch("torchao.quantization.quant_api._check_hardware_support"):
        model = AutoModelForCausalLM.from_pretrained(
            plain, dtype=torch.bfloat16, quantization_config=TorchAoConfig(config)
        )
    model.save_pretrained(out)
    return {
        name.removesuffix(".weight"): each.to(torch.float32).dequantize()
        if isinstance(each, ao.IntxUnpackedToInt8Tensor)
        else each.dequantize(torch.float32)
        for name, each in model.state_dict().items()
        if hasattr(each, "qdata")
    }


WRITERS = {
    "autoawq": autoawq,
    "gptqmodel-4": lambda *folders: gptqmodel(*folders, 4, desc_act=True, act_group_aware=False),
    "gptqmodel-8": lambda *folders: gptqmodel(*folders, 8, sym=False),
    "auto-round": auto_round,
    "auto-round-zeros": lambda *folders: auto_round(*folders, sym=False),
    "modelopt-fp8": lambda *folders: modelopt(*folders, "FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": lambda *folders: modelopt(*folders, "NVFP4_DEFAULT_CFG"),
    "torchao-fp8": lambda *folders: torchao(*folders, is_mixed=False),
    "torchao-mixed": lambda *folders: torchao(*folders, is_mixed=True),
}


def main(case, scratch):
    plain, out, kept = f"{scratch}/plain", f"{scratch}/out", Path(__file__).parent / case
    model = LlamaForCausalLM(CONFIG)
    model.half().save_pretrained(plain)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(plain)
    weights = {f"{name}.weight": each for name, each in WRITERS[case](plain, out).items()}
    assert len(weights) == 7
    stored = {k: v for file in Path(out).glob("*.safetensors") for k, v in load_file(file).items()}
    model.float().load_state_dict({k: weights.get(k, stored.get(k)) for k in model.state_dict()})
    kept.mkdir(exist_ok=True)
    for pattern in ("config.json", "*quant*.json", "model*.safetensors*"):
        for file in Path(out).glob(pattern):
            shutil.copy(file, kept)
    logprobs = model.eval()(TOKENS).logits[0, :-1].log_softmax(-1).gather(1, TOKENS[0, 1:, None])
    expected = {"tokens": TOKENS[0], "logprobs": logprobs[:, 0].detach()}
    save_file(expected, kept.with_suffix(".safetensors"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)

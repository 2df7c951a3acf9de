"""The command-line form of `EngineOptions`, shared by every command that starts an engine."""

import argparse

from octavo.flags.values import context_length, count, json_object, limits, or_none
from octavo.options import (
    BLOCK_SIZES,
    CONVERSIONS,
    DEFAULT_MAX_IMAGES,
    DEVICES,
    DTYPES,
    INDEXER_DTYPES,
    LOGPROBS_MODES,
    MODEL_IMPLS,
    RUNNERS,
    EngineOptions,
)


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Adds every option but the model, which the command supplies as `args.model`."""
    add = parser.add_argument_group("engine").add_argument
    add("--revision", help="branch, tag or commit on the hub")
    add("--download-dir", metavar="DIR", help="the cache for the hub (default: Hugging Face's)")
    add("--tokenizer", metavar="NAME", help="take the tokenizer from another folder or hub name")
    add("--tokenizer-revision", metavar="REVISION", help="that tokenizer's branch, tag or commit")
    add(
        "--hf-token",
        nargs="?",
        const=True,
        metavar="TOKEN",
        help="for the hub; other users can read a command line (default: $HF_TOKEN, or the login)",
    )
    add("--no-hf-token", dest="hf_token", action="store_const", const=False, help=argparse.SUPPRESS)
    add(
        "--skip-tokenizer-init",
        action=argparse.BooleanOptionalAction,
        help="work in token ids alone",
    )
    add("--hf-overrides", type=json_object, metavar="JSON", help="changes to config.json")
    add(
        "--model-impl",
        choices=MODEL_IMPLS,
        help="whose model code runs: vllm means Octavo's (default: that, or else transformers')",
    )
    add(
        "--runner",
        choices=RUNNERS,
        help="pooling gives embeddings or scores (default: as the model's files say)",
    )
    add("--convert", choices=CONVERSIONS, help="what a pooling model gives (default: likewise)")
    add(
        "--pooler-config",
        type=json_object,
        metavar="JSON",
        help="pooling_type, use_activation and dimensions, in place of the model's own",
    )
    add("--load-format", metavar="{auto,dummy}", help="dummy makes random weights")
    add("--device", choices=DEVICES, help="default: the GPU if there is one")
    add(
        "--tensor-parallel-size",
        "-tp",
        type=int,
        metavar="N",
        help="split the model over this many GPUs (default: 1)",
    )
    add(
        "--data-parallel-size",
        "-dp",
        type=int,
        metavar="N",
        help="run this many engines, each with the whole model on its own GPUs (default: 1)",
    )
    add("--dtype", choices=list(DTYPES), help="of weights and activations")
    add(
        "--quantization",
        "-q",
        metavar="fp8",
        help="compress a 16-bit checkpoint's weights as they load; quantized ones need no flag",
    )
    add("--kv-cache-dtype", metavar="{auto,fp8}", help="fp8 holds twice the tokens")
    add("--indexer-dtype", choices=INDEXER_DTYPES, help="fp4 rounds DeepSeek-V4's indexer")
    add(
        "--deterministic",
        action=argparse.BooleanOptionalAction,
        help="give a request the same bits in any batch; for dense models on a GPU",
    )
    add(
        "--max-model-len",
        type=context_length,
        metavar="N",
        help="longest prompt plus answer, such as 8192 or 32K (default: the most that fits)",
    )
    add("--max-num-seqs", type=int, metavar="N", help="most sequences in one step")
    add("--max-num-batched-tokens", type=count, metavar="N", help="most tokens in one step")
    add(
        "--gpu-memory-utilization",
        type=float,
        metavar="SHARE",
        help=f"share of the GPU's memory to use (default: {EngineOptions.gpu_memory_utilization})",
    )
    add(
        "--block-size",
        type=int,
        metavar="{" + ",".join(map(str, BLOCK_SIZES)) + "}",
        help=f"tokens in a block of the KV cache (default: {EngineOptions.block_size})",
    )
    add("--num-gpu-blocks-override", type=int, metavar="N", help="blocks in the KV cache")
    add(
        "--kv-cache-memory-bytes",
        type=count,
        metavar="N",
        help="each device's KV cache, such as 8G, in place of --gpu-memory-utilization",
    )
    add(
        "--kv-offloading-size",
        type=or_none(float),
        metavar="GIB",
        help="keep evicted blocks in this much host memory, over all ranks (default: none)",
    )
    add(
        "--kv-events-config",
        type=or_none(json_object),
        metavar="JSON",
        help="tell cache-aware routers what the prefix cache holds (default: off)",
    )
    add(
        "--logprobs-mode",
        choices=LOGPROBS_MODES,
        help="processed values come after penalties, temperature and top-p (default: raw_logprobs)",
    )
    add(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        help="reuse the KV cache of repeated prefixes (default: on)",
    )
    add("--enforce-eager", action=argparse.BooleanOptionalAction, help="run without CUDA graphs")
    add("--seed", type=int, metavar="N", help="seeds the requests that bring no seed")
    add(
        "--speculative-config",
        "-sc",
        type=json_object,
        metavar="JSON",
        help="how to guess tokens ahead (default: with the checkpoint's MTP head, if it has one)",
    )
    add("--spec-method", metavar="NAME", help="that configuration's method")
    add("--spec-model", metavar="NAME", help="its model")
    add("--spec-tokens", type=int, metavar="N", help="its num_speculative_tokens; 0 turns it off")
    add(
        "--language-model-only",
        action=argparse.BooleanOptionalAction,
        help="load no vision tower, and refuse images",
    )
    add(
        "--limit-mm-per-prompt",
        type=limits,
        metavar="JSON",
        help=f'most images in a prompt (default: {{"image": {DEFAULT_MAX_IMAGES}}})',
    )
    add(
        "--mm-processor-kwargs",
        type=json_object,
        metavar="JSON",
        help="settings for the model's image processor, such as max_pixels",
    )
    # vLLM's second name for one flag, and two abbreviations that are often published.
    for flag, name, kind in (
        ("--device-memory-utilization", "gpu_memory_utilization", float),
        ("--kv-cache-memory", "kv_cache_memory_bytes", count),
        ("--tensor-parallel", "tensor_parallel_size", int),
    ):
        add(flag, dest=name, type=kind, help=argparse.SUPPRESS)
    add = parser.add_argument_group("LoRA").add_argument
    add("--enable-lora", action=argparse.BooleanOptionalAction, help="take adapters")
    add(
        "--max-loras",
        type=int,
        metavar="N",
        help="most adapters in one step (default: those of --lora-modules, from 1 to 8)",
    )
    add(
        "--max-lora-rank",
        type=int,
        metavar="N",
        help=f"default: {EngineOptions.max_lora_rank}",
    )
    add("--max-cpu-loras", type=int, metavar="N", help="adapters that Python's classes keep read")
    add(
        "--lora-target-modules",
        nargs="+",
        metavar="NAME",
        help="adapt only these projections, such as q_proj (default: all)",
    )

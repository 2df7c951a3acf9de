"""From options to an encoder's engine that is ready: load, compile, and try the largest step."""

import torch

from octavo.cgroups import usable_cpus
from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.config import config_from
from octavo.loading.quantization import read_quantization
from octavo.loading.weights import Weights
from octavo.logs import logger
from octavo.messages import EngineRequest
from octavo.options import EngineOptions
from octavo.pooling.bert import ENCODERS, Bert
from octavo.pooling.encoder_engine import EncoderEngine
from octavo.pooling.encoder_runner import EncoderRunner
from octavo.pooling.heads import load_dense
from octavo.pooling.pooler import Pooler
from octavo.pooling.spec import PoolingSpec, read_spec
from octavo.reports import EngineInfo
from octavo.startup import memory
from octavo.startup.build import starting
from octavo.startup.defaults import choose_device, choose_dtype, choose_num_threads
from octavo.startup.onednn import limit_onednn_caches
from octavo.startup.pooling import check_pooling_options, report_pooling
from octavo.startup.progress import load_with_progress
from octavo_kernels import FUSED_ROW_COUNTS, compile_only

# Sequences and tokens in a step. A GPU's must take longer to compute than to launch.
_LIMITS = {"cuda": (4096, 32768), "cpu": (256, 1024)}


@starting()
def start_encoder(checkpoint: Checkpoint, options: EngineOptions) -> EncoderEngine:
    if options.runner == "generate":
        raise StartupError(
            f"{checkpoint.name} is an encoder, which cannot generate: drop --runner."
        )
    check_pooling_options(options)
    device, spec = choose_device(options), read_spec(checkpoint, options)
    fields = checkpoint.read_json("config.json") | {"architectures": None}
    config = config_from(fields, checkpoint.name, ENCODERS)
    # bfloat16 would cost an embedding three bits, and a post-norm model needs none of its range.
    dtype = choose_dtype(
        options.dtype, config.dtype if config.dtype == "bfloat16" else "float16", device
    )
    longest = _longest(config, spec, options)
    max_num_seqs, max_num_tokens = _step_limits(options, device, longest)
    quantization = read_quantization(checkpoint, options.quantization, device)
    config.build(outline := config.weights(dtype, torch.device("meta"), quantization))
    memory.check_weights_fit(outline, device, options)
    report_pooling(spec, config.hidden_size)

    torch.set_num_threads(choose_num_threads(options.num_devices))
    files = [] if options.load_format == "dummy" else checkpoint.weight_files()
    weights = config.weights(dtype, device, quantization, files)
    if spec.has_classifier:
        head = config.classifier(weights, len(spec.labels))
    else:
        head = load_dense(checkpoint, spec, len(spec.modes) * config.hidden_size, device, options)
    runner = EncoderRunner(config, config.build(weights), Pooler(spec.modes, head))
    if device.type == "cuda":
        counts = {min(count, max_num_tokens) for count in (*FUSED_ROW_COUNTS, max_num_tokens)}
        steps = [_made_up_step(count, longest) for count in sorted(counts, reverse=True)]
        with compile_only(usable_cpus()):
            for step in steps:
                runner.run(step)
            _fill(weights, options)
        for step in steps:  # The allocator keeps the largest one's memory, and cuBLAS its plans.
            runner.run(step).wait()
    else:
        limit_onednn_caches()
        _fill(weights, options)
        if memory.can_spare_a_copy(options, weights):
            weights.prepack()

    info = EngineInfo(
        device=device.type,
        dtype=str(dtype).removeprefix("torch."),
        vocab_size=config.vocab_size,
        max_model_len=longest,
        max_num_seqs=max_num_seqs,
        block_size=0,
        num_blocks=0,
        pooled_width=spec.width(config.hidden_size),
    )
    gib = weights.num_bytes / memory.GIB
    logger.info(f"Weights: {gib:.2f} GiB of {info.dtype} on {info.device}")
    logger.info(f"Longest input: {longest:,} tokens, in steps of {max_num_tokens:,}")
    return EncoderEngine(runner, max_num_tokens, info)


def _longest(config: Bert, spec: PoolingSpec, options: EngineOptions) -> int:
    limit, asked = config.max_length, options.max_model_len
    if asked is not None and asked > limit:
        raise StartupError(
            f"--max-model-len {asked} is more than the model's limit: lower it to {limit}."
        )
    return asked or min(limit, spec.max_length or limit)


def _step_limits(options: EngineOptions, device: torch.device, longest: int) -> tuple[int, int]:
    num_seqs, num_tokens = _LIMITS[device.type]
    num_seqs = options.max_num_seqs or num_seqs
    num_tokens = options.max_num_batched_tokens or max(num_tokens, longest)
    if num_tokens < longest:
        raise StartupError(
            f"An encoder takes an input in one step: raise --max-num-batched-tokens to {longest}, "
            f"or lower --max-model-len to {num_tokens}."
        )
    return min(num_seqs, num_tokens), min(num_tokens, num_seqs * longest)


def _fill(weights: Weights, options: EngineOptions) -> None:
    if options.load_format == "dummy":
        weights.fill_randomly(options.seed or 0)
    else:
        load_with_progress(weights, options)


def _made_up_step(num_tokens: int, longest: int) -> list[EngineRequest]:
    lengths = [min(longest, num_tokens - start) for start in range(0, num_tokens, longest)]
    return [EngineRequest(index, [0] * length, 0) for index, length in enumerate(lengths)]

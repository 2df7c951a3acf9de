"""`octavo bench engine`: the fixed workloads through `LLM`, beside the hardware's limit."""

import argparse
import statistics
import time
from dataclasses import asdict, replace

from rich.console import Console
from rich.progress import track

from octavo import LLM, SamplingParams
from octavo.errors import InvalidRequest
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.quantization import read_quantization
from octavo.models import read_family
from octavo.startup.defaults import choose_device, choose_dtype
from octavo_server.bench.errors import BenchError
from octavo_server.bench.hardware import measure_ceilings
from octavo_server.bench.limits import ModelCost, least_seconds
from octavo_server.bench.results import Result, report
from octavo_server.bench.workloads import WARMUP_OUTPUT_LEN, WORKLOADS, Request, make_requests
from octavo_server.engine_flags import engine_options


def main(args: argparse.Namespace) -> None:
    if args.repeats < 1:
        raise BenchError("--repeats must be at least 1.")
    options = replace(engine_options(args), skip_tokenizer_init=True)
    checkpoint = Checkpoint.of(options)
    family = read_family(checkpoint)
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, family.dtype, device)
    sketch = family.sketch(dtype, read_quantization(checkpoint, options.quantization, device))
    model = ModelCost.of(*sketch, family, fp8_keys=options.kv_cache_dtype != "auto")
    ceilings = measure_ceilings(device.type, dtype)
    llm = LLM(**asdict(options))

    results = []
    console = Console(stderr=True)
    for name in track(args.workload, "Measuring", console=console, auto_refresh=False):
        warm_up = [
            Request(prompt, min(output_len, WARMUP_OUTPUT_LEN))
            for prompt, output_len in make_requests(name, family.vocab_size, -1)
        ]
        _time_pass(llm, name, warm_up, args)
        seconds = statistics.median(
            _time_pass(llm, name, make_requests(name, family.vocab_size, seed), args)
            for seed in range(args.repeats)
        )
        least = least_seconds(WORKLOADS[name], model, ceilings)
        num_tokens = sum(output_len for _, output_len in WORKLOADS[name].lengths)
        if num_tokens == 1:
            results.append(Result(name, seconds * 1e3, "ms", least * 1e3, least / seconds))
        else:
            results.append(
                Result(name, num_tokens / seconds, "tok/s", num_tokens / least, least / seconds)
            )
    report(results, ceilings, args.result_filename)


def _time_pass(llm: LLM, name: str, requests: list[Request], args: argparse.Namespace) -> float:
    settings = {"temperature": args.temperature, "top_p": args.top_p}
    started_at = time.perf_counter()
    try:
        outputs = llm.generate(
            [{"prompt_token_ids": prompt} for prompt, _ in requests],
            [
                SamplingParams(max_tokens=output_len, ignore_eos=True, detokenize=False, **settings)
                for _, output_len in requests
            ],
            use_tqdm=False,
        )
    except InvalidRequest as error:
        raise BenchError(f"{name} was refused: {error}") from None
    seconds = time.perf_counter() - started_at
    if [len(output.outputs[0].token_ids) for output in outputs] != [r.output_len for r in requests]:
        raise BenchError(f"{name} was cut short: it needs a longer --max-model-len.")
    return seconds

"""`octavo bench engine`: the fixed workloads through `LLM`, beside the hardware's limit."""

import argparse
from dataclasses import asdict, replace

from rich.console import Console
from rich.progress import track

from octavo import LLM
from octavo.bench import BenchError
from octavo.bench.limits import ModelCost, least_work
from octavo.bench.routing import share_of_experts_read
from octavo.bench.timing import time_workload
from octavo.bench.workloads import WORKLOADS, make_requests
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.quantization import read_quantization
from octavo.models import read_family
from octavo.startup.defaults import choose_device, choose_dtype
from octavo_kernels.bench.hardware import measure_ceilings
from octavo_server.commands.bench.report import Result, report
from octavo_server.engine_flags import engine_options


def main(args: argparse.Namespace) -> None:
    if args.repeats < 1:
        raise BenchError("--repeats must be at least 1.")
    options = replace(engine_options(args), skip_tokenizer_init=True)
    checkpoint = Checkpoint.of(options)
    family = read_family(checkpoint)
    device = choose_device(options)
    dtype = choose_dtype(options.dtype, family.dtype, device)
    built = family.build_on_meta(dtype, read_quantization(checkpoint, options.quantization, device))
    model = ModelCost.of(*built, family, fp8_keys=options.has_fp8_cache)
    ceilings = measure_ceilings(device.type, dtype)
    sampling = {"temperature": args.temperature, "top_p": args.top_p}
    llm, console = LLM(**asdict(options)), Console(stderr=True)
    timings = [
        (name, time_workload(llm, name, family.vocab_size, args.repeats, **sampling))
        for name in track(args.workload, "Measuring", console=console, auto_refresh=False)
    ]
    shares = {}
    if sizes := family.expert_sizes:
        del llm  # A graph does not tell which experts it reads.
        plain = replace(options, speculative_config={"num_speculative_tokens": 0})
        llm = LLM(**asdict(replace(plain, enforce_eager=True)))
        for name in track(args.workload, "Counting experts", console=console, auto_refresh=False):
            requests = make_requests(name, family.vocab_size, seed=0)
            shares[name] = share_of_experts_read(llm, requests, sizes.num_experts, **sampling)

    results = []
    for name, seconds in timings:
        steps = least_work(WORKLOADS[name], model, shares.get(name))
        least = sum(ceilings.least_seconds(*work) for work in steps)
        num_tokens = sum(output_len for _, output_len in WORKLOADS[name].lengths)
        if num_tokens == 1:
            results.append(Result(name, seconds * 1e3, "ms", least * 1e3, least / seconds))
        else:
            results.append(
                Result(name, num_tokens / seconds, "tok/s", num_tokens / least, least / seconds)
            )
    report(results, ceilings, args.result_filename)

"""Times a workload through `LLM`."""

import statistics
import time

from octavo.bench import BenchError
from octavo.bench.workloads import WARMUP_OUTPUT_LEN, Request, make_requests
from octavo.errors import InvalidRequest
from octavo.llm import LLM
from octavo.sampling_params import SamplingParams


def time_workload(
    llm: LLM, name: str, vocab_size: int, repeats: int, *, temperature: float, top_p: float
) -> float:
    """The median seconds of `repeats` passes with fresh prompts, after a short one to warm up."""
    warm_up = make_requests(name, vocab_size, seed=-1)
    passes = [[Request(prompt, min(length, WARMUP_OUTPUT_LEN)) for prompt, length in warm_up]]
    passes += [make_requests(name, vocab_size, seed) for seed in range(repeats)]
    try:
        seconds = [time_pass(llm, requests, temperature, top_p) for requests in passes]
    except BenchError as error:
        raise BenchError(f"{name} {error}") from None
    return statistics.median(seconds[1:])


def time_pass(llm: LLM, requests: list[Request], temperature: float, top_p: float) -> float:
    started_at = time.perf_counter()
    try:
        outputs = llm.generate(
            [{"prompt_token_ids": prompt} for prompt, _ in requests],
            [
                SamplingParams(
                    temperature=temperature,
                    top_p=top_p,
                    max_tokens=output_len,
                    ignore_eos=True,
                    detokenize=False,
                )
                for _, output_len in requests
            ],
            use_tqdm=False,
        )
    except InvalidRequest as error:
        raise BenchError(f"was refused: {error}") from None
    seconds = time.perf_counter() - started_at
    lengths = [len(output.outputs[0].token_ids) for output in outputs]
    if lengths != [request.output_len for request in requests]:
        raise BenchError("was cut short: it needs a longer --max-model-len.")
    return seconds

"""The flags that only `vllm bench serve` has: those that are honoured, ignored and refused."""

import argparse
from typing import Any

from octavo_server.load import flags

BACKENDS = {"vllm": flags.COMPLETIONS, "openai": flags.COMPLETIONS, "openai-chat": flags.CHAT}
DATASETS = ("random", "random-mm", "prefix_repetition", "sharegpt", "custom")
SAMPLING_FIELDS = ("min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
# For each flag of `prefix_repetition`, the one that it stands for and vLLM's default.
PREFIX_REPETITION = {
    "prefix_repetition_prefix_len": ("random_prefix_len", 256),
    "prefix_repetition_suffix_len": ("input_len", 256),
    "prefix_repetition_num_prefixes": ("num_prefixes", 10),
    "prefix_repetition_output_len": ("output_len", 128),
}

# Flags by the reason why they are ignored. None of them changes the requests that are sent.
IGNORED = {
    "tokens are counted by the server, so no tokenizer is loaded": (
        "--tokenizer --tokenizer-mode --trust-remote-code --skip-tokenizer-init"
    ),
    "all four latencies are always reported, at p50, p90 and p99": (
        "--percentile-metrics --metric-percentiles"
    ),
    "the result file has Octavo's fields only": "--metadata --save-detailed",
    "the progress bar shows only on a terminal": "--disable-tqdm",
    "the server must be up already": "--ready-check-timeout-sec",
    "the server names the requests": "--request-id-prefix",
    "no profiler is started": "--profile",
    "plots are made by `octavo bench plot`": (
        "--plot-timeline --timeline-itl-thresholds --plot-dataset-stats"
    ),
    "it belongs to a dataset that is not being run": (
        "--no-stream --hf-subset --hf-split --hf-name --hf-output-len --bfcl-categories "
        "--spec-bench-output-len --spec-bench-category --speed-bench-dataset-subset "
        "--speed-bench-output-len --speed-bench-category --blazedit-min-distance "
        "--blazedit-max-distance --asr-max-audio-len-sec --asr-min-audio-len-sec "
        "--sonnet-input-len --sonnet-output-len --sonnet-prefix-len --no-reranker "
        "--random-batch-size --random-mm-video-encode-fps --timed-trace-chunk-hash-size "
        "--timed-trace-sec-multiplier --timed-trace-label-timestamp --timed-trace-label-hash-ids "
        "--timed-trace-label-input-length --timed-trace-label-output-length"
    ),
}
# Flags by what to do without them.
REFUSED = {
    "give --request-rate several values to sweep": (
        "--ramp-up-strategy --ramp-up-start-rps --ramp-up-end-rps"
    ),
    "arrivals follow --request-rate alone": "--probe-request-rate --self-timed",
    "name one adapter with --model": "--lora-modules --lora-assignment",
    "beam search does not stream, so leave it out": "--use-beam-search",
    "a file holds one run, so sweep or name another file": "--append-result",
    "a dataset is always shuffled, and repeated as needed": "--disable-shuffle --no-oversample",
    "only a dataset's text is sent, so use --dataset-name random-mm for images": (
        "--enable-multimodal-chat --custom-ensure-client-side-data"
    ),
    "certificates are always checked, so name the server's in SSL_CERT_FILE": "--insecure",
}


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "as in vllm bench serve", "Its other flags are ignored with a notice, or refused."
    ).add_argument
    add("--backend", "--endpoint-type", metavar="NAME", help=", ".join(BACKENDS))
    add("--host", help="in place of --base-url")
    add("--port", type=flags.positive, help="likewise")
    add("--served-model-name", metavar="NAME", help="sent in place of --model")
    add("--dataset-name", metavar="NAME", help=", ".join(DATASETS))
    add("--save-result", action="store_true", help="save the run under a name with the time in it")
    add("--result-dir", metavar="FOLDER", help="where the run is saved")

    def add_unlisted(*names: str, **options: Any) -> None:
        add(*names, help=argparse.SUPPRESS, **options)

    for name in SAMPLING_FIELDS:
        add_unlisted(flags.flag(name), type=float)
    for name in (*PREFIX_REPETITION, "sharegpt_output_len"):
        add_unlisted(flags.flag(name), type=flags.positive)
    add_unlisted("--custom-output-len", type=int)
    add_unlisted("--logprobs", type=flags.count)
    add_unlisted("--chat-template-kwargs", type=flags.json_object)
    add_unlisted("--skip-chat-template", action="store_true")
    add_unlisted("--random-mm-limit-mm-per-prompt", type=flags.json_object)
    # vLLM takes any abbreviation, and its recipes use these.
    add_unlisted("--random-input", dest="input_len", type=flags.positive)
    add_unlisted("--random-output", dest="output_len", type=flags.positive)
    add_unlisted("--num-prompt", dest="num_prompts", type=flags.positive)
    for names in (*IGNORED.values(), *REFUSED.values()):
        for name in names.split():
            add_unlisted(name, dest=name, nargs="*")

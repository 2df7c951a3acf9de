"""Rewrites a line that was meant for `vllm bench serve` in terms of our own flags."""

import argparse
import math
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path

from octavo.bench import BenchError
from octavo_server.load.flags import CHAT, COMPLETIONS, DEFAULT_HOST, DEFAULT_PORT, flag
from octavo_server.load.images import spread_of
from octavo_server.load.vllm_flags import (
    BACKENDS,
    DATASETS,
    IGNORED,
    PREFIX_REPETITION,
    REFUSED,
    SAMPLING_FIELDS,
)

_FILE_DATASETS = ("sharegpt", "custom")
_CUSTOM_OUTPUT_LEN = 256  # vLLM's default; -1 asks for each record's own


def translate(args: argparse.Namespace) -> list[str]:
    """Changes `args` in place, and returns notices of what differs from vLLM."""
    if refusals := [f"{name} is not supported: {why}" for name, why in _given(args, REFUSED)]:
        raise BenchError("\n".join(refusals))
    notices = [f"{name} is ignored: {why}" for name, why in _given(args, IGNORED)]
    _set_server(args)
    notices += _set_dataset(args)
    _check_image_limit(args)
    _set_sampling(args)
    notices += _set_result_file(args)
    return notices


def _given(args: argparse.Namespace, table: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for reason, names in table.items():
        yield from ((name, reason) for name in names.split() if getattr(args, name) is not None)


def _set_server(args: argparse.Namespace) -> None:
    if args.base_url is None:
        host = args.host or DEFAULT_HOST
        host = f"[{host}]" if ":" in host and not host.startswith("[") else host
        args.base_url = f"http://{host}:{args.port or DEFAULT_PORT}"
    args.model = args.served_model_name or args.model
    if args.backend is None:
        return
    if (endpoint := BACKENDS.get(args.backend)) is None:
        raise BenchError(
            f"--backend {args.backend} is not supported: only generated text is timed, "
            f"so choose from {', '.join(BACKENDS)}"
        )
    if args.endpoint not in (None, endpoint):
        raise BenchError(f"--backend {args.backend} needs --endpoint {endpoint}")
    args.endpoint = endpoint


def _set_dataset(args: argparse.Namespace) -> Iterator[str]:
    name = args.dataset_name
    if name not in (None, *DATASETS):
        raise BenchError(
            f"--dataset-name {name} is not supported: choose from {', '.join(DATASETS)}. "
            "Prompts that are saved as JSON Lines can be run as custom"
        )
    if name and args.workload:
        raise BenchError("--dataset-name does not apply to --workload")
    if name in _FILE_DATASETS and not args.dataset_path:
        raise BenchError(f"--dataset-name {name} needs --dataset-path")
    # vLLM reads only the flags of the dataset that is named.
    unused = [] if name == "prefix_repetition" else list(PREFIX_REPETITION)
    unused += [f"{other}_output_len" for other in _FILE_DATASETS if other != name]
    if name in _FILE_DATASETS:
        unused += ["input_len", "random_range_ratio", "random_prefix_len"]
    elif name:
        unused += ["dataset_path"]
    for each in (each for each in unused if getattr(args, each) is not None):
        setattr(args, each, None)
        yield f"{flag(each)} is ignored: it belongs to a dataset that is not being run"

    if name == "random-mm" and args.random_mm_base_items_per_request is None:
        args.random_mm_base_items_per_request = 1
    elif name == "prefix_repetition":
        for theirs, (ours, default) in PREFIX_REPETITION.items():
            setattr(args, ours, getattr(args, theirs) or getattr(args, ours) or default)
    elif name == "sharegpt":
        args.output_len = args.sharegpt_output_len or args.output_len
        args.num_turns = args.num_turns or 1
        args.endpoint = args.endpoint or (COMPLETIONS if args.num_turns == 1 else CHAT)
    elif name == "custom":
        output_len = args.custom_output_len or args.output_len or _CUSTOM_OUTPUT_LEN
        args.output_len = output_len if output_len > 0 else None
        args.endpoint = args.endpoint or (COMPLETIONS if args.skip_chat_template else CHAT)
        if args.endpoint == COMPLETIONS and not args.skip_chat_template:
            yield "prompts are sent without the chat template: use --backend openai-chat to have it"


def _check_image_limit(args: argparse.Namespace) -> None:
    """vLLM would cap a request's images at the limit. Here a limit that would bind is refused."""
    limit = (args.random_mm_limit_mm_per_prompt or {}).get("image", math.inf)
    num_images = args.random_mm_base_items_per_request or 0
    most = num_images + spread_of(num_images, args.random_mm_num_mm_items_range_ratio or 0)
    if not isinstance(limit, int | float) or limit < most:
        raise BenchError(
            f"--random-mm-limit-mm-per-prompt must allow {most} images: "
            "ask for fewer with --random-mm-base-items-per-request"
        )


def _set_sampling(args: argparse.Namespace) -> None:
    fields = {name: getattr(args, name) for name in (*SAMPLING_FIELDS, "chat_template_kwargs")}
    if args.logprobs is not None:
        if args.endpoint == CHAT:
            raise BenchError(f"--logprobs needs --endpoint {COMPLETIONS}")
        args.endpoint, fields["logprobs"] = COMPLETIONS, args.logprobs
    given = {name: value for name, value in fields.items() if value is not None}
    args.extra_body = given | (args.extra_body or {})


def _set_result_file(args: argparse.Namespace) -> Iterator[str]:
    if args.save_result and not args.result_filename:
        parts = [args.label or args.backend or "openai", (args.model or "").rpartition("/")[2]]
        stem = "-".join([*filter(None, parts), f"{datetime.now():%Y%m%d-%H%M%S}"])
        args.result_filename = Path(re.sub(r"[^\w.-]", "_", stem) + ".json")
    if args.result_dir and args.result_filename:
        try:
            Path(args.result_dir).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BenchError(f"cannot make {args.result_dir}: {error.strerror}") from None
        args.result_filename = args.result_dir / args.result_filename
    elif args.result_dir:
        yield "--result-dir is ignored: add --save-result to save the run"
    if args.save_result:
        yield f"the run is saved in {args.result_filename}, with Octavo's fields and not vLLM's"

"""What a pooling job may ask of a model. Each check raises `InvalidRequest`."""

from collections.abc import Sequence
from typing import Any

from octavo.errors import InvalidRequest
from octavo.frontend.chat import Conversation
from octavo.frontend.inputs import validation
from octavo.frontend.inputs.prompt import image_sources_of, unpack_prompt
from octavo.pooling.spec import PoolingSpec
from octavo.pooling_params import PoolingJob
from octavo.reports import EngineInfo

_MAX_INSTRUCTION_CHARS = 16_384  # It is repeated for each document.
_FOR_SCORES = ("instruction", "max_tokens_per_query", "max_tokens_per_doc")


def check_job(job: PoolingJob, spec: PoolingSpec, info: EngineInfo) -> None:
    """All but its inputs."""
    params = job.params
    tasks = [spec.task, "score"] if len(spec.labels) <= 1 else [spec.task]
    if job.task not in tasks:
        kind = "an embedding model" if spec.task == "embed" else "a classifier"
        kind += f" with {len(spec.labels)} labels" if len(spec.labels) > 1 else ""
        problem = f"This model is {kind}, so it can {' and '.join(tasks)} but not {job.task}."
        raise InvalidRequest(problem, "model")
    if not job.inputs:
        raise InvalidRequest(f"{job.param} must not be empty.", job.param)
    validation.check_integer("priority", job.priority, validation.INT64_MIN, validation.INT64_MAX)
    if job.cache_salt is not None:
        validation.check_strings("cache_salt", [job.cache_salt], 1)
    if (count := params.truncate_prompt_tokens) not in (None, -1):
        validation.check_integer("truncate_prompt_tokens", count, 1, info.max_model_len)
    if params.truncation_side not in (None, "left", "right"):
        raise InvalidRequest("truncation_side must be left or right.", "truncation_side")
    if params.prompt_name not in (None, *(prompts := spec.modules.model.prompts or {})):
        known = ", ".join(prompts) or "none"
        problem = f"prompt_name cannot be {params.prompt_name!r:.60}: this model has {known}."
        raise InvalidRequest(problem, "prompt_name")
    for name in _FOR_SCORES:
        if (value := getattr(params, name)) and job.task != "score":
            raise InvalidRequest(f"{name} is only for scores.", name)
        if value is not None and name != "instruction":
            validation.check_integer(name, value, 0, validation.INT64_MAX)
    if (text := params.instruction) and not (
        _is_text(text) and len(text) <= _MAX_INSTRUCTION_CHARS
    ):
        problem = f"instruction must be a text of at most {_MAX_INSTRUCTION_CHARS:,} characters."
        raise InvalidRequest(problem, "instruction")
    if params.dimensions is not None:
        _check_dimensions(params.dimensions, spec, info.pooled_width)


def checked_prompts(job: PoolingJob, vocab_size: int) -> tuple[list[Any], list[str | None]]:
    """Each input as a text, a conversation or token ids, and each one's cache salt."""
    contents, salts = list(job.inputs), [job.cache_salt] * len(job.inputs)
    for index, prompt in enumerate(job.inputs):
        if _is_text(prompt) or isinstance(prompt, Conversation):
            continue
        try:
            content, salt = unpack_prompt(prompt)
            if image_sources_of(prompt)[0]:
                raise InvalidRequest("A pooling model takes no images.", "multi_modal_data")
            if salt is not None:
                validation.check_strings("cache_salt", [salt], 1)
                salts[index] = salt
            if not isinstance(content, str):
                content = validation.checked_tokens(job.param, content, vocab_size)
            elif not _is_text(content):
                raise InvalidRequest("Text must be valid Unicode.", job.param)
        except InvalidRequest as error:
            raise naming_input(error, job, index) from None
        contents[index] = content
    return contents, salts


def checked_pairs(job: PoolingJob) -> Sequence[tuple[str, str]]:
    checked = ""  # One query may stand beside thousands of documents.
    for index, pair in enumerate(job.inputs):
        match pair:
            case (query, document) if _is_text(document) and (query is checked or _is_text(query)):
                checked = query
            case _:
                error = InvalidRequest("A score needs two texts of valid Unicode.", job.param)
                raise naming_input(error, job, index)
    return job.inputs


def naming_input(error: InvalidRequest, job: PoolingJob, index: int) -> InvalidRequest:
    error.args = (f"The input at index {job.first_index + index}: {error}",)
    return error


def _check_dimensions(dimensions: int, spec: PoolingSpec, width: int) -> None:
    if spec.task != "embed":
        raise InvalidRequest("dimensions is only for embeddings.", "dimensions")
    validation.check_integer("dimensions", dimensions, 1, width)
    allowed = spec.allowed_dimensions
    if allowed is not None and dimensions not in (*allowed, width):
        listed = ", ".join(map(str, sorted({*allowed, width})))
        problem = f"dimensions cannot be {dimensions}: this model was trained for {listed}."
        raise InvalidRequest(problem, "dimensions")


def _is_text(value: object) -> bool:
    """The tokenizer takes no lone surrogate, and would not say which text has one."""
    try:
        return isinstance(value, str) and (value.isascii() or bool(value.encode()))
    except UnicodeError:
        return False

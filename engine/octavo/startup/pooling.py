"""What a decoder's start does differently if it is to give embeddings or scores."""

import dataclasses
from collections.abc import Callable
from functools import cache

from msgspec.structs import replace
from tokenizers import Tokenizer

from octavo.errors import StartupError
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.config import ENCODER_TYPES, config_from
from octavo.loading.weights import Weights
from octavo.logs import logger
from octavo.models import FAMILIES, read_family
from octavo.models.base import CausalModel, Family
from octavo.options import EngineOptions
from octavo.pooling.decoder import LogitPooler, StatePooler
from octavo.pooling.heads import declare_layer, load_dense
from octavo.pooling.pooler import Pooler
from octavo.pooling.spec import PoolingSpec, read_spec
from octavo.runner.output import ModelRunnerOutput
from octavo.runner.sampler import Hidden


class PooledDecoder:
    """The start goes on with its `options`, `family` and `longest` context."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        self._checkpoint = checkpoint
        self._spec = spec = read_spec(checkpoint, options)
        if spec.is_encoder:  # Only a start with several ranks brings one here.
            raise StartupError(
                "--tensor-parallel-size cannot split an encoder: use octavo cluster "
                "--num-replicas for more devices."
            )
        check_pooling_options(options)
        self.family = replace(_family(checkpoint), has_lm_head=spec.token_head is not None)
        self.width = spec.width(self.family.hidden_size)
        self.longest = self.family.context_limit(options.max_model_len)
        if options.max_model_len is None:
            self.longest = min(self.longest, spec.max_length or self.longest)
        self.options = dataclasses.replace(
            options,
            # The cache holds keys and values, and not the states that other modes need.
            enable_prefix_caching=options.enable_prefix_caching and spec.reads_last_token_only,
            speculative_config={"num_speculative_tokens": 0},
            language_model_only=True,
        )

    def declare(
        self, model: CausalModel, weights: Weights, max_num_seqs: int
    ) -> Callable[[Hidden], Callable[[], ModelRunnerOutput]]:
        spec, hidden_size = self._spec, self.family.hidden_size
        if weights.shard.rank == 0:
            report_pooling(spec, hidden_size)
        if token_head := spec.token_head:
            return LogitPooler(model, self._ids_of(token_head.tokens), token_head.is_difference)
        width = len(spec.modes) * hidden_size
        if spec.has_classifier:
            sizes = width, len(spec.labels)
            head = [declare_layer(weights, "score", sizes, weights.has("score.bias"))]
        else:
            head = load_dense(self._checkpoint, spec, width, weights.device, self.options)
        return StatePooler(model, Pooler(spec.modes, head), max_num_seqs)

    def _ids_of(self, tokens: tuple[str | int, ...]) -> list[int]:
        ids, tokenizer = [], cache(self._tokenizer)
        for token in tokens:
            found = tokenizer().token_to_id(token) if isinstance(token, str) else token
            if found is None or found >= self.family.vocab_size:
                raise StartupError(
                    f"The classifier's token {token!r} is not in the model's vocabulary: check "
                    "classifier_from_token, or the LogitScore module."
                )
            ids.append(found)
        return ids

    def _tokenizer(self) -> Tokenizer:
        """Without transformers, which takes seconds to import."""
        options = self.options
        source = self._checkpoint.with_tokenizer(options.tokenizer, options.tokenizer_revision)
        try:
            return Tokenizer.from_file(str(source.folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises plain exceptions
            raise StartupError(
                f"classifier_from_token needs the tokenizer.json of {source.name} ({error!s:.100})."
            ) from None


def check_pooling_options(options: EngineOptions) -> None:
    if options.asks_for_speculation:
        raise StartupError("--speculative-config is for generating, and this model pools.")
    if options.deterministic:
        raise StartupError("--deterministic is for generating, and this model pools.")


def report_pooling(spec: PoolingSpec, hidden_size: int) -> None:
    """Logs what the files and the options came to."""
    width = spec.width(hidden_size)
    if (spec.dimensions or 0) > width:
        raise StartupError(
            f"The embeddings have {width} dimensions, so they cannot be cut to {spec.dimensions}: "
            "lower it in --pooler-config."
        )
    what = f"embeddings of {spec.dimensions or width}" if spec.task == "embed" else "classes"
    what = "a score" if len(spec.labels) == 1 else what
    activation = spec.activation if spec.activates else "identity"
    logger.info(f"Pooling: {what}, by {' and '.join(spec.modes)}, then {activation}")


def _family(checkpoint: Checkpoint) -> Family:
    if not (fields := checkpoint.read_json("config.json")):
        return read_family(checkpoint)  # It says what is missing.
    if "text_config" not in fields and str(fields.get("model_type")) not in FAMILIES:
        name = (fields.get("architectures") or [fields.get("model_type")])[0]
        raise StartupError(
            f"{checkpoint.name} is a {name} model, which Octavo does not support: choose an "
            f"encoder of type {', '.join(ENCODER_TYPES)}, or a decoder of type "
            f"{', '.join(FAMILIES)}."
        )
    return config_from(fields | {"architectures": None}, checkpoint.name, FAMILIES)

"""Decides how an engine speculates, if it does, and builds the drafter beside the model."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
import torch

from octavo.distributed.rendezvous import Rendezvous
from octavo.errors import StartupError
from octavo.kv_cache.storage import CacheConfig, CacheRegistry
from octavo.loading.checkpoint import Checkpoint
from octavo.loading.config import Fields
from octavo.loading.quantization import read_quantization
from octavo.loading.weights import Weights
from octavo.logs import logger
from octavo.models import read_family
from octavo.models.base import CausalModel, Family
from octavo.options import EngineOptions
from octavo.runner.model_runner import ModelRunner
from octavo.scheduling.drafts import DraftPolicy
from octavo.speculation.block import BlockProposer
from octavo.speculation.chain import ChainProposer
from octavo.speculation.drafters.base import Drafter, read_draft_layers
from octavo.speculation.drafters.dflash import DFlash, DFlashConfig
from octavo.speculation.drafters.draft_model import DraftModel
from octavo.speculation.drafters.eagle3 import Eagle3, Eagle3Config
from octavo.speculation.drafters.files import drafter_files
from octavo.speculation.drafters.gemma_assistant import AssistantConfig, GemmaAssistant
from octavo.speculation.drafters.mtp import head_of
from octavo.speculation.ngram import NgramProposer
from octavo.speculation.proposer import Proposer
from octavo.speculation.speculator import Speculator
from octavo.speculation.synthetic import SyntheticAcceptance
from octavo.speculative_config import MAX_DRAFTS, SpeculativeConfig

_USUAL_DRAFTS = 3
_MOST_FOR_A_HEAD = 1 / 8  # of the memory that the model leaves, unless the head was asked for

_T = TypeVar("_T")
# It declares the drafter's weights and cache. What it returns needs the cache to be placed.
_Declare = Callable[[CausalModel, CacheRegistry], Callable[[ModelRunner], Proposer]]


@dataclass
class Target:
    """The model that is to be served, before it is built."""

    options: EngineOptions
    family: Family
    weights: Weights
    files: list[Path]
    spare_bytes: int  # after its weights, and the cache for a context that was asked for


@dataclass
class Speculation:
    config: SpeculativeConfig
    method: str
    max_drafts: int
    declare: _Declare
    weights: list[Weights] = field(default_factory=list)  # of a drafter that has its own files

    def attach(self, runner: ModelRunner, proposer: Proposer) -> DraftPolicy:
        runner.speculator = Speculator(runner, proposer)
        if self.config.is_synthetic:
            rates = self.config.synthetic_rates(self.max_drafts)
            runner.sampler.override_draws = SyntheticAcceptance(rates, runner.model.vocab_size)
        pinned = self.config.num_speculative_tokens_per_batch_size
        return DraftPolicy(self.max_drafts, proposer.max_num_seqs, pinned)


def plan_speculation(target: Target, ranks: Rendezvous, stack: ExitStack) -> Speculation | None:
    """`stack` holds the drafter's files until its weights are loaded."""
    config = SpeculativeConfig.read(target.options.speculative_config or {})
    pinned = [count for *_, count in config.num_speculative_tokens_per_batch_size]
    asked = config.num_speculative_tokens
    if asked is None and pinned:
        asked = max(pinned)
    if asked == 0:
        return None
    if config.method == "ngram":
        ngram = partial(NgramProposer, sizes=config.ngram_sizes)
        return Speculation(config, "ngram", asked or _USUAL_DRAFTS, lambda *_: ngram)
    if config.model not in (None, target.options.model) or config.method not in (None, "mtp"):
        return _with_own_files(config, asked, target, ranks, stack)
    if target.options.speculative_config:
        if obstacle := _obstacle_to_head(target, is_asked=True):
            raise StartupError(f"This model cannot speculate with MTP, as {obstacle}.")
    else:
        obstacle = _obstacle_to_head(target, is_asked=False)
        if not all(ranks.minimum(int(obstacle is None))):
            return None
    return Speculation(config, "mtp", asked or _USUAL_DRAFTS, partial(_declare_head, target))


def _declare_head(
    target: Target, model: CausalModel, cache: CacheRegistry
) -> Callable[[ModelRunner], Proposer]:
    known = head_of(target.family)
    assert known
    head = known[1](target.weights, cache)
    head.attach(model, target.weights)
    return partial(ChainProposer, drafter=head)


def _obstacle_to_head(target: Target, is_asked: bool) -> str | None:
    """A head that nobody asked for must not stop a start, so it is first tried without memory."""
    family, weights, known = target.family, target.weights, head_of(target.family)
    if known is None:
        return f"{family.model_type} has no such head: name a drafter as the model, or use ngram"
    marker, build = known
    if not weights.has(marker) and (target.files or not is_asked):
        return f"the checkpoint lacks {marker}: use the method ngram"
    if is_asked:
        return None
    meta = torch.device("meta")
    trial = family.weights(weights.dtype, meta, weights.quantization, target.files, weights.shard)
    try:
        cache = CacheConfig(weights.dtype, meta, family.block_size_multiple, 16, 1)
        build(trial, CacheRegistry(cache))
        trial.checked_names()
        if trial.num_bytes <= _MOST_FOR_A_HEAD * target.spare_bytes:
            return None
        obstacle = "memory is short"
    except StartupError as error:
        obstacle = str(error).rstrip(".")
    logger.info(f"The checkpoint's MTP head is left out: {obstacle}.")
    return obstacle


def _with_own_files(
    config: SpeculativeConfig,
    asked: int | None,
    target: Target,
    ranks: Rendezvous,
    stack: ExitStack,
) -> Speculation:
    name, options, like = config.model or "", target.options, target.weights
    if ranks.rank:
        ranks.minimum()  # rank 0 downloads, once
    checkpoint = Checkpoint.open(name, config.revision, options.download_dir, options.hf_token)
    fields = checkpoint.read_json("config.json")
    method = _method_of(fields, config, name)
    files = [] if options.load_format == "dummy" else stack.enter_context(drafter_files(checkpoint))
    if not ranks.rank:
        ranks.minimum()
    quantization = read_quantization(checkpoint, config.quantization, like.device)
    arguments = like.dtype, like.device, quantization, files, like.shard
    count = asked or _suggested_drafts(fields)

    def chain(build: Callable[[CacheRegistry, CausalModel], Drafter]) -> Speculation:
        def declare(model: CausalModel, cache: CacheRegistry) -> Callable[[ModelRunner], Proposer]:
            return partial(ChainProposer, drafter=build(cache, model))

        return Speculation(config, method, count or _USUAL_DRAFTS, declare, [weights])

    if method == "draft_model":
        family = read_family(checkpoint)
        weights = family.weights(*arguments)
        return chain(partial(DraftModel, family, weights))
    weights = Weights(*arguments)
    if method == "mtp":
        assistant = _read(fields, AssistantConfig, name)
        return chain(partial(GemmaAssistant, assistant, weights, family=target.family))
    weights.rename(r"^model\.", "")
    weights.skip("verifier_")  # speculators trains against these
    layers = read_draft_layers(fields, name)
    if method == "eagle3":
        return chain(partial(Eagle3, _read(fields, Eagle3Config, name), layers, weights))
    dflash = _read(fields, DFlashConfig, name)
    if (count := count or min(dflash.max_drafts, MAX_DRAFTS)) > dflash.max_drafts:
        raise StartupError(f"num_speculative_tokens can be at most {dflash.max_drafts} for {name}.")

    def declare(model: CausalModel, cache: CacheRegistry) -> Callable[[ModelRunner], Proposer]:
        return partial(BlockProposer, drafter=DFlash(dflash, layers, weights, cache, model))

    return Speculation(config, method, count, declare, [weights])


def _method_of(fields: Fields, config: SpeculativeConfig, name: str) -> str:
    if not fields:
        raise StartupError(f"The drafter {name} has no config.json: give a model's folder.")
    kind = f"{fields.get('speculators_model_type', '')} {fields.get('architectures')}".lower()
    for word in ("dspark", "dflash2", "medusa", "mlpspeculator", "peagle"):
        if word in kind:
            raise StartupError(f"{name} is a {word} drafter, which is not supported.")
    found = None
    if str(fields.get("model_type")).startswith("gemma4") and "assistant" in fields["model_type"]:
        found = "mtp"
    elif "dflash" in kind or "dflash_config" in fields:
        found = "dflash"
    elif "eagle3" in kind or "draft_vocab_size" in fields:
        found = "eagle3"
    # vLLM takes Gemma's assistant as a draft model too, and any DFlash file names itself.
    if config.method in (None, found) or (found, config.method) == ("mtp", "draft_model"):
        return found or "draft_model"
    if found is None and config.method in ("draft_model", "eagle3"):
        return config.method
    raise StartupError(
        f"{name} is for the method {found or 'draft_model'}, not {config.method}: leave it out."
    )


def _suggested_drafts(fields: Fields) -> int | None:
    match fields:
        case {"speculators_config": {"proposal_methods": [{"speculative_tokens": int(count)}, *_]}}:
            return min(max(count, 1), MAX_DRAFTS)
    return None


def _read(fields: Fields, kind: type[_T], name: str) -> _T:
    try:
        return msgspec.convert({k: v for k, v in fields.items() if v is not None}, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"The config.json of {name} is invalid ({error}): mend it.") from None

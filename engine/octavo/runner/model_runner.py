"""Runs steps on the device. Nothing here waits for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from octavo.distributed.shard import Shard
from octavo.kv_cache.storage import KVCache
from octavo.models.base import CausalModel
from octavo.runner.arrangement import Arranger
from octavo.runner.graphs import Graphs
from octavo.runner.inputs import BatchShape, Inputs, RequestTables
from octavo.runner.output import ModelRunnerOutput
from octavo.runner.sampler import Hidden, Masks, Sampler
from octavo.scheduling.output import SchedulerOutput
from octavo_kernels import batch_invariant, overlapped_launches, unchecked


class ModelRunner:
    """The engine's executor on one device. Each step is a `forward` and then a `sample`."""

    def __init__(
        self,
        model: CausalModel,
        cache: KVCache,
        shard: Shard,
        max_num_tokens: int,
        seed: int | None,
    ) -> None:
        self.model, self.cache, self.max_num_tokens = model, cache, max_num_tokens
        self.runs_ahead = cache.config.device.type == "cuda"
        self._group = shard.group
        self._tables = RequestTables(cache, max_drafts=0)
        self._inputs = Inputs(cache, self._tables, max_num_tokens)
        # Only layers without a window share prefixes, and if there are any they use table 0.
        shares = any(shares for _, shares in cache.attentions)
        first_table = self._tables.host_blocks[0] if shares else None
        self._arranger = Arranger(first_table, cache.config.block_size)
        self._sampler = Sampler(model, self._tables.progress, seed)
        self._states = model.embedding.new_empty(max_num_tokens, model.embedding.size(1))
        self._graphs: Graphs | None = None
        self._hidden: Hidden  # of the step that is between its two calls

    def forward(self, scheduled: SchedulerOutput) -> None:
        self._tables.update(scheduled)
        arranged = self._arranger.arrange(scheduled)
        shape = BatchShape(arranged.num_tokens, bool(arranged.chunks or arranged.prefixes))
        padded = self._graphs.pad(shape) if self._graphs else None
        self._inputs.write(scheduled, arranged, padded or shape)
        if self._graphs and padded:
            self._graphs.replay(padded)
        else:
            # Like a graph's replay, decoding relies on the checks that prompts' steps make.
            with unchecked(not shape.planned):
                self._run_model(shape)
        for new in scheduled.new_requests:
            self._sampler.admit(new)
        self._hidden = Hidden(self._states, self._inputs.tokens(padded or shape), arranged)

    def blank_masks(self, req_indexes: list[int]) -> Masks:
        return self._sampler.blank_masks(req_indexes)

    def sample(self, masks: Masks | None) -> Callable[[], ModelRunnerOutput]:
        with self.computing():
            output = self._sampler.sample(self._hidden, masks)
        if output.requests and self._group:
            self._group.broadcast(self._tables.progress)  # only rank 0 has the settings and masks
        return output.wait

    def capture_graphs(self, max_padded: int) -> None:
        """From here on the pools must stay where they are."""
        max_num_seqs = self.cache.config.max_num_seqs
        self._graphs = Graphs(self._run_model, max_num_seqs, self.max_num_tokens, max_padded)

    def on_failure(self, report: Callable[[str], None]) -> None:
        """One device has no worker to lose."""

    def close(self) -> None:
        """Drops the graphs, which hold the collectives of a group that is about to end."""
        self._graphs = None

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The modes in which the engine calls every op."""
        is_invariant = self.cache.config.batch_invariant
        with torch.inference_mode(), overlapped_launches(), batch_invariant(is_invariant):
            yield

    def _run_model(self, shape: BatchShape) -> None:
        with self.computing():
            self.model.forward(self._inputs.prepare(shape), self._states[: shape.num_tokens])

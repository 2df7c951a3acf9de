"""Runs steps on the device. Nothing here waits for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch

from octavo.distributed.shard import Shard
from octavo.kv_cache.storage import KVCache
from octavo.layers.images import StepImages
from octavo.models.base import CausalModel
from octavo.runner.adapters import Adapters
from octavo.runner.arrangement import Arrangement, Arranger
from octavo.runner.graphs import Graphs, Padding, graph_shapes
from octavo.runner.inputs import BatchShape, Inputs, RequestTables
from octavo.runner.offload import Offloader
from octavo.runner.output import ModelRunnerOutput, PendingOutput
from octavo.runner.sampler import Hidden, Masks, Sampler
from octavo.scheduling.output import SchedulerOutput
from octavo.vision.steps import Vision
from octavo_kernels import batch_invariant, overlapped_launches, unchecked

_MOST_GRAPHED_DRAWS = 32


class Speculator(Protocol):
    """Writes the next step's drafts into the requests' progress. See `octavo.speculation`."""

    def propose(
        self, scheduled: SchedulerOutput, shape: BatchShape, hidden: Hidden, output: PendingOutput
    ) -> None: ...

    def drafts_of(self, req_indexes: list[int]) -> list[list[int]]: ...

    def capture_graphs(self, shapes: list[BatchShape], draft_counts: Sequence[int]) -> None: ...


class _Step(NamedTuple):
    """What `forward` leaves for `sample`."""

    scheduled: SchedulerOutput
    shape: BatchShape
    hidden: Hidden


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
        self.group = shard.group
        self.tables = RequestTables(cache)
        self.inputs = Inputs(cache, self.tables, max_num_tokens)
        # Only layers without a window share prefixes, and if there are any they use table 0.
        shares = any(shares for _, shares in cache.attentions)
        first_table = self.tables.host_blocks[0] if shares else None
        self._arranger = Arranger(first_table, cache.config.block_size)
        self.graphs = Graphs()
        self.sampler = Sampler(model, self.tables.progress, seed, self.graphs)
        self.states = model.embedding.new_empty(max_num_tokens, model.embedding.size(1))
        self.speculator: Speculator | None = None
        self.adapters: Adapters | None = None
        self.vision: Vision | None = None
        self.offloader: Offloader | None = None
        # For embeddings and scores, this takes the sampler's place. See `octavo.pooling`.
        self.pooler: Callable[[Hidden], Callable[[], ModelRunnerOutput]] | None = None
        self._padding: Padding | None = None
        self._step: _Step

    def forward(self, scheduled: SchedulerOutput) -> None:
        if self.offloader:
            self.offloader.before_step(scheduled)
        self.tables.update(scheduled)
        arranged = self._arranger.arrange(scheduled)
        is_planned = bool(arranged.chunks or arranged.prefixes)
        shape = BatchShape(arranged.num_tokens, is_planned, scheduled.num_drafts)
        shape = (self._padding and self._padding.pad(shape, bool(arranged.decodes))) or shape
        images = self._write_step(scheduled, arranged, shape)
        run = self.run_model
        if self.adapters and self.adapters.write(scheduled, arranged, shape):
            run = self.adapters.run_adapted
        # Like a graph's replay, decoding relies on the checks that prompts' steps make.
        with unchecked(not is_planned):
            if images:
                run(shape, images)
            else:
                self.graphs.run(run, shape)
        for new in scheduled.new_requests:
            self.sampler.admit(new)
        hidden = Hidden(self.states, self.inputs.tokens(shape), arranged)
        self._step = _Step(scheduled, shape, hidden)

    def blank_masks(self, req_indexes: list[int]) -> Masks:
        return self.sampler.blank_masks(req_indexes)

    def drafts_of(self, req_indexes: list[int]) -> list[list[int]]:
        assert self.speculator
        return self.speculator.drafts_of(req_indexes)

    def sample(self, masks: Masks | None) -> Callable[[], ModelRunnerOutput]:
        with self.computing():
            wait = self.pooler(self._step.hidden) if self.pooler else self._draw(masks)
        if self.offloader:
            self.offloader.after_step(self._step.scheduled)
        return wait

    def capture_graphs(self, max_padded: int, draft_counts: Sequence[int]) -> None:
        """From here on the pools must stay where they are."""
        limits = self.cache.config.max_num_seqs, self.max_num_tokens, max_padded
        by_count = [graph_shapes(*limits, count) for count in draft_counts]
        shapes = sorted((shape for each in by_count for shape in each), reverse=True)
        # Planned steps with fewer drafts than the most are seldom run, and have many shapes.
        self.graphs.deferred = {s for s in shapes if s.planned and s.num_drafts < max(draft_counts)}
        if self.adapters:
            self.graphs.capture(self.adapters.run_adapted, shapes)
        self.graphs.capture(self.run_model, shapes)
        self._padding = Padding(by_count, max_padded)
        with self.computing():
            # In a group, one rank could replay a collective that another launches.
            if not (self.group or self.pooler):
                counts = range(1, min(*limits[:2], _MOST_GRAPHED_DRAWS) + 1)
                exact = [BatchShape(count, False, 0) for count in counts]
                tokens = {
                    s.num_tokens: self.inputs.tokens(self._padding.pad(s) or s) for s in exact
                }
                self.sampler.capture_graphs(self.states, tokens)
            if self.speculator:
                self.speculator.capture_graphs(shapes, draft_counts)

    def on_failure(self, report: Callable[[str], None]) -> None:
        """One device has no worker to lose."""

    def close(self) -> None:
        """Drops the graphs, which hold the collectives of a group that is about to end."""
        self.graphs.clear()

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The modes in which the engine calls every op."""
        is_invariant = self.cache.config.batch_invariant
        with torch.inference_mode(), overlapped_launches(), batch_invariant(is_invariant):
            yield

    def run_model(self, shape: BatchShape, images: StepImages | None = None) -> None:
        with self.computing():
            batch = self.inputs.prepare(shape)
            if images:
                batch = batch._replace(images=images, input_ids=images.filled(batch.input_ids))
            self.model.forward(batch, self.states[: shape.num_tokens])

    def _draw(self, masks: Masks | None) -> Callable[[], ModelRunnerOutput]:
        output = self.sampler.sample(self._step.hidden, masks)
        if output.requests and self.group:
            self.group.broadcast(self.tables.progress)  # only rank 0 has settings and masks
        if self.speculator:
            self.speculator.propose(*self._step, output)
        return output.wait

    def _write_step(
        self, scheduled: SchedulerOutput, arranged: Arrangement, shape: BatchShape
    ) -> StepImages | None:
        if (vision := self.vision) is None:
            self.inputs.write(scheduled, arranged, shape)
            return None
        for new in scheduled.new_requests:
            self.tables.position_shifts[new.req_index] += vision.final_shift(new.spec)
        in_order = arranged.decodes + arranged.prefills
        self.inputs.write(scheduled, arranged, shape, vision.shifts(in_order))
        with torch.inference_mode():
            return vision.images(in_order, shape.num_tokens)

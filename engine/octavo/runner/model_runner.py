"""Runs steps on the device. Nothing here waits for it."""

import torch

from octavo.distributed.shard import Shard
from octavo.kv_cache.storage import KVCache
from octavo.models.base import CausalModel
from octavo.runner.arrangement import Arranger
from octavo.runner.graphs import Graphs
from octavo.runner.inputs import BatchShape, Inputs
from octavo.runner.sampler import Hidden, Sampler
from octavo.scheduling.request import Step
from octavo_kernels import batch_invariant, overlapped_launches, unchecked


class Runner:
    def __init__(
        self,
        model: CausalModel,
        cache: KVCache,
        shard: Shard,
        max_num_tokens: int,
        seed: int | None,
    ) -> None:
        self.max_num_tokens = max_num_tokens
        self.runs_ahead = cache.config.device.type == "cuda"
        self._model, self._invariant = model, cache.config.batch_invariant
        self._inputs = Inputs(cache, max_num_tokens)
        shares = any(shares for _, shares in cache.attentions)  # then table 0 has no window
        self._arranger = Arranger(
            self._inputs.host_tables[0] if shares else None, cache.config.block_size
        )
        self._hidden = model.embedding.new_empty(max_num_tokens, model.embedding.size(1))
        self._graphs: Graphs | None = None
        self.sampler = Sampler(model, self._inputs.drawn, seed, self._invariant, shard)

    def forward(self, step: Step) -> Hidden:
        self._inputs.write_tables(step)
        arrangement = self._arranger.arrange(step)
        shape = BatchShape(arrangement.num_tokens, bool(arrangement.chunks or arrangement.prefixes))
        padded = self._graphs.pad(shape) if self._graphs else None
        self._inputs.write_step(step, arrangement, padded or shape)
        if self._graphs and padded:
            self._graphs.replay(padded)
        else:
            # Like a graph's replay, decoding relies on the checks that prompts' steps make.
            with unchecked(not shape.planned):
                self._run_model(shape)
        for admission in step.admissions:
            self.sampler.admit(admission)
        return Hidden(self._hidden, arrangement.decodes, arrangement.prefills)

    def capture_graphs(self, max_num_seqs: int, max_padded: int) -> None:
        """From here on the pools must stay where they are."""
        self._graphs = Graphs(self._run_model, max_num_seqs, self.max_num_tokens, max_padded)

    def drop_graphs(self) -> None:
        self._graphs = None

    @torch.inference_mode()
    def _run_model(self, shape: BatchShape) -> None:
        with overlapped_launches(), batch_invariant(self._invariant):
            self._model.forward(self._inputs.batch(shape), self._hidden[: shape.num_tokens])

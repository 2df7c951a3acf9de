"""Runs a proposer after each step's sampling. Like the model runner, it waits for nothing."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch

from octavo.runner.graphs import padded_sizes
from octavo.runner.inputs import BatchShape, aligned
from octavo.runner.model_runner import ModelRunner
from octavo.runner.output import PendingOutput
from octavo.runner.sampler import Hidden
from octavo.runner.transfer import download, upload_into
from octavo.scheduling.output import SchedulerOutput
from octavo.speculation.proposer import Drafting, Proposer
from octavo_kernels import SETTINGS, progress

_WORDS = SETTINGS.itemsize // 4
_FIELDS = 3  # for each request: its index, the place of its first draw, and its slots


class Speculator:
    def __init__(self, runner: ModelRunner, proposer: Proposer) -> None:
        self._runner, self.proposer = runner, proposer
        self._progress = runner.tables.progress
        self._most = min(proposer.max_num_seqs, runner.cache.config.max_num_seqs)
        self._next_ids = self._progress.new_zeros(runner.max_num_tokens)
        self._requests = self._progress.new_zeros((_FIELDS + _WORDS) * aligned(self._most))
        self._padded_counts: list[int] = []
        self._on_host = self._progress.cpu()
        self._downloaded = torch.cuda.Event() if self._progress.is_cuda else None

    def propose(
        self, scheduled: SchedulerOutput, shape: BatchShape, hidden: Hidden, output: PendingOutput
    ) -> None:
        runner = self._runner
        for new in scheduled.new_requests:
            self.proposer.admit(new)
        self._write_next_ids(hidden, output)
        runner.graphs.run(self._follow, shape)
        if scheduled.num_proposed:
            count = self._write_requests(hidden)
            runner.graphs.run(self._propose, (count, scheduled.num_proposed))
            if runner.group:
                runner.group.broadcast(self._progress)
        if any(each.spec.rules for each in output.requests):  # their masks depend on the drafts
            self._on_host = download(self._progress)
            if self._downloaded:
                self._downloaded.record()

    def drafts_of(self, req_indexes: list[int]) -> list[list[int]]:
        if self._downloaded:
            self._downloaded.synchronize()
        drafts: list[list[int]] = self._on_host.numpy()[req_indexes, progress.DRAFTS :].tolist()
        return drafts

    def capture_graphs(self, shapes: list[BatchShape], draft_counts: Sequence[int]) -> None:
        self._padded_counts = sorted(padded_sizes(1, self._most, self._most))
        sizes = [(count, k) for count in self._padded_counts for k in draft_counts if k]
        self._runner.graphs.capture(self._propose, reversed(sizes))
        self._runner.graphs.capture(self._follow, shapes)

    def _write_next_ids(self, hidden: Hidden, output: PendingOutput) -> None:
        """The token after each of the step's: the next of a prompt, or else the one drawn there."""
        arranged, draws = hidden.arranged, output.draws
        if arranged.prefills or len(output.requests) < len(arranged.decodes):
            known, end = np.zeros(arranged.num_tokens, np.int32), 0
            for each in arranged.decodes + arranged.prefills:
                start, end = end, end + each.num_tokens
                if each.tokens is not None:
                    known[start : end - 1], known[end - 1] = each.tokens[1:], each.next_token
            upload_into(self._next_ids[: len(known)], known)
        if draws is not None:
            if self._runner.group:
                self._runner.group.broadcast(draws)
            places = slice(len(draws)) if output.places is None else output.places
            self._next_ids[places] = draws[:, 0]

    def _write_requests(self, hidden: Hidden) -> int:
        """Returns their number, with padding."""
        columns, end = [], 0
        for each in hidden.arranged.decodes + hidden.arranged.prefills:
            end += each.num_tokens
            if each.samples:
                columns.append((each.req_index, end - 1 - each.num_drafts, each.num_slots))
        count = len(columns)
        if self._padded_counts:
            count = self._padded_counts[bisect_left(self._padded_counts, count)]
        columns += [(self._runner.tables.spare_index, 0, 0)] * (aligned(count) - len(columns))
        fields = np.array(columns, np.int32).T
        settings = self._runner.sampler.draft_settings(fields[0])
        buffer = np.concatenate([fields.ravel(), settings.ravel()])
        upload_into(self._requests[: len(buffer)], buffer)
        return count

    def _follow(self, shape: BatchShape) -> None:
        inputs, count = self._runner.inputs, shape.num_tokens
        # A drafter has its own RoPE, so LongRoPE's shift is left out.
        batch = inputs.batch(shape)._replace(positions=inputs.tokens(shape).positions[:count])
        self.proposer.follow(batch, self._next_ids[:count])

    def _propose(self, sizes: tuple[int, int]) -> None:
        count, num_drafts = sizes
        fields, settings = self._requests.tensor_split([_FIELDS * aligned(count)])
        req_indexes, firsts, num_slots = fields.view(_FIELDS, -1)[:, :count]
        held = self._progress.index_select(0, req_indexes)
        requests = Drafting(
            req_indexes=req_indexes,
            places=firsts + (held[:, progress.NUM_SAMPLED] - 1).clamp_(min=0),
            last_tokens=held[:, progress.LAST_TOKEN],
            positions=held[:, progress.NUM_COMPUTED],
            num_slots=num_slots,
            settings=settings[: count * _WORDS].view(count, _WORDS),
        )
        drafts = self.proposer.propose(requests, num_drafts)
        self._progress[req_indexes, progress.DRAFTS : progress.DRAFTS + num_drafts] = drafts

"""Compares packed steps of a model from transformers with that model as it runs by itself."""

from collections.abc import Iterator

import torch
from torch import Tensor

from octavo.kv_cache.layout import TableWrite
from octavo.messages import EngineRequest, Sampling
from octavo.models.transformers_backend.isolation import relative_errors
from octavo.models.transformers_backend.model import TransformersModel
from octavo.models.transformers_backend.refusal import Unsupported
from octavo.runner.model_runner import ModelRunner
from octavo.scheduling.output import NewRequest, ScheduledRequest, SchedulerOutput

_LENGTHS = (90, 37, 21)
_WIDEST_WINDOW = 256  # Crossing a wider one costs too much. The probe has read it from the mask.
_PAST_WINDOW = 32
_NUM_DECODES = 5
_NUM_COMPARED = 20  # of each sequence's last tokens, which have the most behind them
# Errors relative to the logits' spread, set well above what rounding does to trained models.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}


class Comparison:
    """Several sequences are computed together in uneven chunks, and then a token at a time."""

    def __init__(self, runner: ModelRunner, model: TransformersModel) -> None:
        self._runner, self._model, self._config = runner, model, runner.cache.config
        crossed = [each + _PAST_WINDOW for each in runner.cache.windows if each <= _WIDEST_WINDOW]
        lengths = [max([_LENGTHS[0], *crossed]), *_LENGTHS[1:]][: self._config.max_num_seqs]
        generator = torch.Generator().manual_seed(0)
        self._sequences = [
            torch.randint(model.vocab_size, (length,), generator=generator, device="cpu")
            for length in (min(each, self._config.max_length) for each in lengths)
        ]
        with torch.inference_mode():
            self._expected = [
                model.halves.plain_logits(each.to(self._config.device))[-_NUM_COMPARED:].cpu()
                for each in self._sequences
            ]
        self.num_blocks = sum(len(blocks) for *_, blocks in self._table_writes())

    def check(self) -> None:
        """Raises `Unsupported`. The pool must have `num_blocks`, which this overwrites."""
        for hidden, expected in zip(self._hidden_states(), self._expected, strict=True):
            with self._runner.computing():
                ours = self._model.logits(hidden[-_NUM_COMPARED:]).cpu()
            errors = relative_errors(_centred(ours), _centred(expected))
            # Medians, because rounding may send a few tokens to other experts.
            error = max(part.median() for part in (errors, errors[-_NUM_DECODES:]))
            if error > _TOLERANCES[self._config.dtype]:
                raise Unsupported(
                    f"its logits in a packed step differ from the plain model's by {error:.1%}"
                )

    def _hidden_states(self) -> list[Tensor]:
        parts: list[list[Tensor]] = [[] for _ in self._sequences]
        for step in self._steps():
            self._runner.forward(step)
            first = 0
            for each in step.requests:
                states = self._runner.states[first : (first := first + each.num_tokens)]
                parts[each.req_index].append(states.clone())
        self._runner.tables.clear()  # The warm-up's pool is smaller than these tables need.
        return [torch.cat(each) for each in parts]

    def _steps(self) -> Iterator[SchedulerOutput]:
        specs = [
            EngineRequest(index, tokens.tolist(), 1, Sampling(seed=0))
            for index, tokens in enumerate(self._sequences)
        ]
        new, writes = [NewRequest(each, each.id, []) for each in specs], self._table_writes()
        share, starts = self._runner.max_num_tokens // len(specs), [0] * len(specs)
        while due := [each for each in specs if starts[each.id] < len(each.prompt)]:
            requests = []
            for spec in due:
                start, length = starts[spec.id], len(spec.prompt)
                chunk = min(
                    share, length // (3 if spec.id == 0 else 2), length - _NUM_DECODES - start
                )
                tokens = spec.prompt[start : start + max(chunk, 1)]
                requests.append(ScheduledRequest(spec, spec.id, start, len(tokens), tokens, False))
                starts[spec.id] += len(tokens)
            requests.sort(key=lambda each: each.num_tokens > 1)  # as the runner arranges them
            yield SchedulerOutput(requests, new, writes, {})
            new, writes = [], []

    def _table_writes(self) -> list[TableWrite]:
        writes, first = [], 0
        for table in range(len(self._runner.cache.windows)):
            for index, tokens in enumerate(self._sequences):
                count = -(-len(tokens) // self._config.block_size)
                writes.append(TableWrite(table, index, 0, list(range(first, first + count))))
                first += count
        return writes


def _centred(logits: Tensor) -> Tensor:
    """A shift of all logits changes no probability. Some models mask tokens with huge ones."""
    kept = ~(logits < -1e9)
    logits = logits.where(kept, 0)
    return (logits - logits.sum(1, keepdim=True) / kept.sum(1, keepdim=True)).where(kept, 0)

"""From hidden states to drawn tokens and logprobs."""

from __future__ import annotations

import random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.constraints.bitmask import num_words
from octavo.distributed.shard import Shard
from octavo.models.base import CausalModel
from octavo.runner.draws import Draws, Scores
from octavo.runner.transfer import download, upload, upload_into
from octavo.scheduling.request import Admission, Piece
from octavo_kernels import MAX_SEEN, SETTINGS, batch_invariant, overlapped_launches, sample

_NO_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
# Logits are made for this many rows at once, which bounds their memory. Logprobs need a copy.
_ROWS_AT_ONCE, _SCORED_ROWS_AT_ONCE = 256, 128


class Hidden(NamedTuple):
    """A forward pass's output: a row for each of `decodes`, then the rows of `prefills`."""

    states: Tensor
    decodes: list[Piece]
    prefills: list[Piece]


class Masks(NamedTuple):
    rows: list[int]
    bits: Tensor  # on the host


class Sampler:
    def __init__(
        self, model: CausalModel, drawn: Tensor, seed: int | None, invariant: bool, shard: Shard
    ) -> None:
        self._invariant, self._group = invariant, shard.group
        self._model, self._drawn, self._device = model, drawn, drawn.device
        self._settings = np.zeros(len(drawn), SETTINGS)
        self._biases: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by row: tokens and amounts
        self._seen = drawn.new_empty(len(drawn), model.vocab_size, dtype=torch.int16)
        self._no_masks = drawn.new_zeros(1, num_words(model.vocab_size))
        self._seeds = random.Random(seed)

    def admit(self, admission: Admission) -> None:
        spec, row, outputs, _ = admission
        sampling = spec.sampling
        record = self._settings[row]
        for name in ("temperature", "min_p", "top_k", "top_p", *_NO_PENALTIES):
            record[name] = getattr(sampling, name)
        record["seed"] = self._seeds.getrandbits(63) if sampling.seed is None else sampling.seed
        record["row"] = row
        self._biases.pop(row, None)
        if bias := sampling.logit_bias:
            self._biases[row] = np.array(list(bias)), np.array(list(bias.values()), np.float32)
        if any(getattr(sampling, name) != off for name, off in _NO_PENALTIES.items()):
            seen = np.zeros(self._model.vocab_size, np.int16)
            seen[np.asarray(spec.prompt)] = 1
            tokens, counts = np.unique(np.array(outputs, np.int64), return_counts=True)
            seen[tokens] += np.minimum(2 * counts, MAX_SEEN).astype(np.int16)
            upload_into(self._seen[row], seen)

    def blank_masks(self, rows: list[int]) -> Masks:
        """To be filled where the device can read them: a full batch's masks are megabytes."""
        shape, is_pinned = (len(rows), self._no_masks.size(1)), self._device.type == "cuda"
        return Masks(rows, torch.empty(shape, dtype=torch.int32, pin_memory=is_pinned))

    @torch.inference_mode()
    def draw(self, hidden: Hidden, masks: Masks | None) -> Draws:
        draws, places = Draws([]), []
        end = 0
        for piece in hidden.decodes + hidden.prefills:
            start, end = end, end + piece.num_tokens
            if piece.samples:
                draws.pieces.append(piece)
                places.append(end - 1)
            if piece.scores_prompt:
                self._score_prompt(piece, hidden.states[start:end], draws)
        if places:
            if places[-1] == len(places) - 1:
                states = hidden.states[: len(places)]
            else:
                states = hidden.states.index_select(0, upload(np.array(places), self._device))
            self._sample(states, masks, draws)
        if self._device.type == "cuda":
            draws.done = torch.cuda.Event()
            draws.done.record()
        if places and self._group:
            self._group.broadcast(self._drawn)  # only rank 0 knows the settings and the masks
        return draws

    def logits(self, states: Tensor) -> Tensor:
        with overlapped_launches(), batch_invariant(self._invariant):
            return self._model.logits(states)

    def _sample(self, states: Tensor, masks: Masks | None, draws: Draws) -> None:
        pieces, bits = draws.pieces, self._no_masks
        self._settings["mask_row"] = -1
        if masks is not None:
            self._settings["mask_row"][masks.rows] = range(len(masks.rows))
            bits = masks.bits.to(self._device, non_blocking=True)
        is_scored = any(piece.spec.logprobs is not None for piece in pieces)
        at_once = _SCORED_ROWS_AT_ONCE if is_scored else _ROWS_AT_ONCE
        for start in range(0, len(pieces), at_once):
            some = slice(start, start + at_once)
            self._sample_some(states[some], pieces[some], bits, draws)
        draws.drawn = download(self._drawn)

    def _sample_some(self, states: Tensor, pieces: list[Piece], bits: Tensor, draws: Draws) -> None:
        rows = [piece.row for piece in pieces]
        settings = self._settings.take(rows)
        settings["position"] = [piece.start + piece.num_tokens for piece in pieces]
        records = upload(settings.view(np.int32).reshape(len(rows), -1), self._device)
        scored = [index for index, piece in enumerate(pieces) if piece.spec.logprobs is not None]
        with overlapped_launches():
            logits = self.logits(states)
            if scored:  # logprobs are of the model's own distribution, and sampling alters it
                places = upload(np.array([scored, [rows[index] for index in scored]]), self._device)
                raw_logits = logits.index_select(0, places[0])
            if self._biases:
                self._add_biases(logits, rows)
            sample(logits, records, self._seen, bits, self._drawn)
        if scored:
            specs = [pieces[index].spec for index in scored]
            tokens = self._drawn[:, 0].index_select(0, places[1])
            scores = Scores(raw_logits, tokens, [spec.logprobs or 0 for spec in specs])
            draws.scores.append(([spec.id for spec in specs], scores))

    def _add_biases(self, logits: Tensor, rows: list[int]) -> None:
        biases = [
            (index, *self._biases[row]) for index, row in enumerate(rows) if row in self._biases
        ]
        if biases:
            places = np.concatenate(
                [index * logits.size(1) + tokens for index, tokens, _ in biases]
            )
            amounts = np.concatenate([amounts for *_, amounts in biases])
            logits.view(-1).index_add_(
                0, upload(places, self._device), upload(amounts, self._device)
            )

    def _score_prompt(self, piece: Piece, states: Tensor, draws: Draws) -> None:
        spec = piece.spec
        following = spec.prompt[piece.start + 1 : piece.start + 1 + len(states)]
        for offset in range(0, len(following), _SCORED_ROWS_AT_ONCE):
            tokens = np.array(following[offset : offset + _SCORED_ROWS_AT_ONCE], np.int32)
            logits = self.logits(states[offset : offset + len(tokens)])
            counts = [spec.prompt_logprobs or 0] * len(tokens)
            scores = Scores(logits, upload(tokens, self._device), counts)
            draws.prompt_scores.append((spec.id, piece.start + offset, scores))

"""Made-up steps, to compile every kernel and to measure memory before the first request."""

from collections.abc import Callable, Iterator

import torch

from octavo.kv_cache.layout import NO_STATE, StateMove
from octavo.messages import MAX_LOGPROBS, EngineRequest, Sampling
from octavo.runner.model_runner import ModelRunner
from octavo.scheduling.drafts import DraftPolicy
from octavo.scheduling.output import NewRequest, ScheduledRequest, SchedulerOutput
from octavo.startup.memory import StepBytes
from octavo.vision.encoder import ASPECT_MARGIN
from octavo.vision.steps import Vision
from octavo_kernels import FEW_TOKENS, FUSED_ROW_COUNTS

_EVERY_OPTION = Sampling(top_k=1, top_p=0.5, presence_penalty=1.0, logit_bias={0: 1.0}, seed=0)


class WarmUp:
    """Its steps use every option, and all their requests read and write block 0 and state 0."""

    def __init__(self, runner: ModelRunner, drafts: DraftPolicy | None) -> None:
        self._runner, self._config, self._drafts = runner, runner.cache.config, drafts

    def call_each_kernel(self) -> None:
        """Prefill attention comes first, being the slowest to compile."""
        most, max_num_seqs = self._runner.max_num_tokens, self._config.max_num_seqs
        # Attention merges few and many queries with different kernels.
        decode_only = [(count, count) for count in (2, min(max_num_seqs, 2 * FEW_TOKENS))]
        sizes = [(most, max_num_seqs), *decode_only, *((n, 1) for n in FUSED_ROW_COUNTS)]
        for num_tokens, num_requests in sizes:
            self._run(self._step(min(num_tokens, most), num_requests))
        for step in self._steps_with_drafts():
            self._run(step)
        model = self._runner.model
        with self._runner.computing():
            for count in FUSED_ROW_COUNTS:
                model.logits(model.embedding.new_zeros(count, model.embedding.size(1)))

    def measure_worst_step(self) -> StepBytes:
        """The graphs' own pool, the larger of a forward pass and sampling, and the vision tower."""
        step = self._step(self._runner.max_num_tokens, self._config.max_num_seqs)
        forward = _measured(lambda: self._forward(step))
        sample = _measured(lambda: self._sample(step))
        drafting = StepBytes()
        if self._drafts:
            count = min(self._drafts.max_num_seqs, self._runner.max_num_tokens)
            step = self._step(count, count)._replace(num_proposed=self._drafts.choices[-1])
            drafting = _measured(lambda: self._run(step))
        vision = self._runner.vision
        images = self._measure_images(vision) if vision else StepBytes()
        peaks = zip(forward, sample, drafting, images, strict=True)
        return StepBytes(*(max(a, c) + max(a, b, c) + d for a, b, c, d in peaks))

    def _measure_images(self, vision: Vision) -> StepBytes:
        held: list[int] = []
        most = self._runner.max_num_tokens
        with torch.inference_mode():
            tower = _measured(lambda: held.append(vision.encoder.run_worst_case(most)))
        # Some towers have a mask, which grows with the square.
        return StepBytes(*(int(each * ASPECT_MARGIN**2) + held[0] for each in tower))

    def _steps_with_drafts(self) -> Iterator[SchedulerOutput]:
        """Attention has kernels for each number of drafts, and a drafter for each batch size."""
        if (drafts := self._drafts) is None:
            return
        most = min(drafts.max_num_seqs, self._config.max_num_seqs)
        for num_drafts in drafts.choices[1:]:
            width = 1 + num_drafts
            for count in {min(each, most) for each in (2, 2 * FEW_TOKENS, *FUSED_ROW_COUNTS)}:
                step = self._step(count, count)
                if count * width > self._runner.max_num_tokens:
                    yield step._replace(num_proposed=num_drafts)
                    continue
                decodes = [
                    each._replace(tokens=None, num_tokens=width, scores_prompt=False)
                    for each in step.requests
                ]
                step = step._replace(num_drafts=num_drafts, num_proposed=num_drafts)
                yield step._replace(requests=decodes)
                if count == 2:  # beside a prompt, which makes the step's tokens few or many
                    for length in (1, min(2 * FEW_TOKENS, self._runner.max_num_tokens - width)):
                        prompt = self._step(length, 1).requests[0]
                        yield step._replace(requests=[decodes[1], prompt])

    def _run(self, step: SchedulerOutput) -> None:
        self._forward(step)
        self._sample(step)

    def _forward(self, step: SchedulerOutput) -> None:
        self._runner.forward(step)
        if self._runner.adapters:  # A step with an adapter has other kernels, and is larger.
            adapted = [each._replace(lora_slot=0) for each in step.new_requests]
            self._runner.forward(step._replace(new_requests=adapted))

    def _step(self, num_tokens: int, num_requests: int) -> SchedulerOutput:
        max_length = self._config.max_length
        fewest = -(-num_tokens // max_length)
        num_requests = min(max(num_requests, fewest), self._config.max_num_seqs, num_tokens)
        step = SchedulerOutput([], [], [], {})
        for index in range(num_requests):
            prompt = [0] * min(max_length, num_tokens - (num_requests - 1 - index))
            num_tokens -= len(prompt)
            sampling = Sampling(seed=0) if index else _EVERY_OPTION
            spec = EngineRequest(
                index, prompt, 1, sampling, logprobs=MAX_LOGPROBS, prompt_logprobs=MAX_LOGPROBS
            )
            step.new_requests.append(NewRequest(spec, index, []))
            request = ScheduledRequest(spec, index, 0, len(prompt), prompt, True, True)
            step.requests.append(request._replace(num_slots=max_length))
            step.state_moves[index] = StateMove(NO_STATE, 0)
        return step

    def _sample(self, step: SchedulerOutput) -> None:
        masks = self._runner.blank_masks(
            [each.req_index for each in step.requests for _ in range(1 + each.num_drafts)]
        )
        masks.bits.numpy().fill(-1)
        self._runner.sample(masks)


def _measured(work: Callable[[], None]) -> StepBytes:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    work()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return StepBytes(
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(),
        torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved(),
    )

"""The sampler against a reference that sorts, in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_checks import DEVICE, INTERPRETED, ints, randn
from octavo_kernels import top_logprobs
from octavo_kernels.sampling.noise import gumbel_twin
from octavo_kernels.sampling.sample import sample
from octavo_kernels.sampling.settings import SETTINGS

DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "repetition_penalty": 1.0, "mask_row": -1}
VOCAB = 151936 if DEVICE == "cuda" else 9001


def draw(logits, options, seen=None, masks=None):
    """`options` has a dict for each row. Return the tokens and failures."""
    count, vocab = logits.shape
    records = np.zeros(count, SETTINGS)
    for index, row_options in enumerate(options):
        for name, value in (DEFAULTS | {"row": count - 1 - index} | row_options).items():
            records[name][index] = value
    seen = logits.new_zeros(count, vocab, dtype=torch.int16) if seen is None else seen
    masks = ints([[0] * -(-vocab // 32)]) if masks is None else masks
    results = ints([[-7, -7]] * count)
    sample(logits.clone(), ints(records.view(np.int32).reshape(count, -1)), seen, masks, results)
    return results.flip(0).T.tolist()


def kept_probabilities(logits, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0, **_):
    weights = (logits.double().cpu() / temperature).softmax(0)
    weights[weights < min_p * weights.max()] = 0
    ordered = weights.sort(descending=True).values
    if top_k:
        weights[weights < ordered[top_k - 1]] = 0
        ordered = weights.sort(descending=True).values
    needed = ordered.cumsum(0) - ordered < top_p * ordered.sum()
    weights[weights < ordered[needed][-1]] = 0
    return weights / weights.sum()


FILTERS = st.fixed_dictionaries(
    {"seed": st.integers(-(2**63), 2**63 - 1), "position": st.integers(0, 10**6)},
    optional={
        "temperature": st.sampled_from([0.0, 0.3, 2.0]),
        "top_k": st.sampled_from([1, 2, 20, 700, 8500, VOCAB]),
        "top_p": st.sampled_from([1e-6, 0.3, 0.95]),
        "min_p": st.sampled_from([0.01, 0.5, 1.0]),
    },
)


@settings(max_examples=20)
@given(
    options=st.lists(FILTERS, min_size=1, max_size=6),
    spread=st.sampled_from([1e-3, 3.0, 40.0]),
    ties=st.booleans(),
)
def test_draws_the_best_noisy_logit_that_the_filters_keep(options, spread, ties):
    torch.manual_seed(len(options))
    logits = randn(
        len(options), VOCAB, scale=spread, dtype=torch.bfloat16 if ties else torch.float32
    ).float()
    tokens, failures = draw(logits, options)
    assert not any(failures)
    for row, row_options, token in zip(logits.cpu(), options, tokens, strict=True):
        if row_options.get("temperature") == 0:
            assert token == row.argmax()
            continue
        position = torch.tensor([row_options["position"]], dtype=torch.int32)
        noise = gumbel_twin(torch.tensor([row_options["seed"]]), position, VOCAB)[0]
        assert token == (kept_probabilities(row, **row_options).log() + noise).argmax()


@pytest.mark.skipif(INTERPRETED, reason="too slow, and the noise is compared with the twin's above")
@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.7, "top_k": 12, "top_p": 0.9, "min_p": 0.01}]
)
def test_frequencies_follow_the_distribution(options, varied):
    logits, count = randn(40), 20000
    tokens, _ = draw(
        logits.expand(count, -1).contiguous(), [options | {varied: i} for i in range(count)]
    )
    observed = torch.tensor(tokens).bincount(minlength=40)
    expected = kept_probabilities(logits, **options) * count
    assert not observed[expected == 0].any()
    chi_square = ((observed - expected).square() / expected)[expected > 0].sum()
    freedom = (expected > 0).sum() - 1
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


def test_penalties_count_each_draw():
    logits, options = randn(1, 50, scale=2.0), {"temperature": 0}
    options |= {"presence_penalty": 0.4, "frequency_penalty": 0.3, "repetition_penalty": 1.3}
    in_prompt = torch.arange(50, device=DEVICE) % 3 == 0
    seen, counts = in_prompt.to(torch.int16)[None].clone(), torch.zeros(50, device=DEVICE)
    for _ in range(40):
        factor = torch.where(in_prompt | (counts > 0), 1.3, 1.0)
        expected = (
            torch.minimum(logits[0] / factor, logits[0] * factor)
            - 0.3 * counts
            - 0.4 * (counts > 0)
        )
        [token], _ = draw(logits, [options], seen)
        assert token == expected.argmax()
        counts[token] += 1
    assert counts.max() > 1


def test_masks_and_failures_touch_only_their_rows():
    logits = randn(6, VOCAB)
    logits[2, 4000], logits[3, 17] = torch.nan, torch.inf
    masks = ints([[0] * -(-VOCAB // 32)] * 2)
    masks[1, 200] = -(2**31)
    options = [{"temperature": 0}, {"mask_row": 1, "top_k": 5, "top_p": 0.5}, {"top_p": 0.5}]
    options += [{"temperature": 0}, {"mask_row": 0}, {"temperature": 0, "mask_row": 1}]
    tokens, failures = draw(logits, options, masks=masks)
    assert tokens == [logits[0].argmax(), 200 * 32 + 31, 0, 0, 0, 200 * 32 + 31]
    assert failures == [0, 0, 1, 1, 1, 0]


@pytest.mark.parametrize("k", [0, 1, 20])
def test_top_logprobs(k):
    logits = randn(3, VOCAB, scale=4.0, dtype=torch.bfloat16).float()
    tokens = ints([0, VOCAB - 1, int(logits[2].argmax())])
    logprobs, ranks, top_tokens = top_logprobs(logits, tokens, k)
    expected = logits.double().log_softmax(1)
    given = expected.gather(1, tokens.long()[:, None])
    best = expected.sort(descending=True).values[:, :k]
    torch.testing.assert_close(logprobs.double(), torch.cat([given, best], 1), atol=1e-5, rtol=0)
    assert torch.equal(expected.gather(1, top_tokens.long()), best)
    assert all(len(set(row)) == k for row in top_tokens.tolist())
    assert ranks.tolist() == ((expected > given).sum(1) + 1).tolist()
    assert k == 0 or logprobs[2, 0] == logprobs[2, 1]

"""The sampler against a reference that sorts, in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_checks import DEVICE, INTERPRETED, ints, randn
from octavo_kernels import (
    SETTINGS,
    StepTokens,
    accept,
    look_up_ngrams,
    prepare_inputs,
    sample,
    top_logprobs,
)
from octavo_kernels.sampling.noise import gumbel_twin

DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "repetition_penalty": 1.0, "mask_row": -1}
VOCAB = 151936 if DEVICE == "cuda" else 9001


def records_of(options):
    records = np.zeros(len(options), SETTINGS)
    for index, row_options in enumerate(options):
        for name, value in (DEFAULTS | {"batch_index": index} | row_options).items():
            if name != "position":
                records[name][index] = value
    return ints(records.view(np.int32).reshape(len(options), -1))


def draw(logits, options, masks=None):
    """`options` has a dict for each row. Return the tokens and failures."""
    count, vocab = logits.shape
    seen = logits.new_zeros(1, vocab, dtype=torch.int16)
    masks = ints([[0] * -(-vocab // 32)]) if masks is None else masks
    positions = ints([each.get("position", 0) - 1 for each in options])
    draws, tokens = ints([[-7, -7]] * count), StepTokens(torch.zeros_like(positions), positions)
    sample(logits.clone(), records_of(options), tokens, seen, masks, draws)
    return draws.T.tolist()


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


@pytest.mark.parametrize("num_drafts", [0, 3])
def test_penalties_count_each_token_that_is_kept(num_drafts):
    logits, options = randn(1, 50, scale=2.0), {"temperature": 0}
    options |= {"presence_penalty": 0.4, "frequency_penalty": 0.3, "repetition_penalty": 1.3}
    in_prompt = torch.arange(50, device=DEVICE) % 3 == 0
    seen, counts = in_prompt.to(torch.int16)[None].clone(), torch.zeros(50, device=DEVICE)
    expected = []
    for _ in range(44):
        factor = torch.where(in_prompt | (counts > 0), 1.3, 1.0)
        penalized = torch.minimum(logits[0] / factor, logits[0] * factor)
        expected.append(int((penalized - 0.3 * counts - 0.4 * (counts > 0)).argmax()))
        counts[expected[-1]] += 1
    assert counts.max() > 1

    width, done, progress = 1 + num_drafts, 0, ints([[0] * 3])
    rows = [{"drafts_before": j, "drafts_after": num_drafts - j} for j in range(width)]
    records, draws = records_of([options | row for row in rows]), ints([[0, 0]] * width)
    for step in range(10 if num_drafts else 40):
        num_right = step % width
        drafts = [(expected[done + j] + (j == num_right)) % 50 for j in range(num_drafts)]
        tokens = StepTokens(ints([0, *drafts]), ints(range(done, done + width)))
        sample(logits.repeat(width, 1), records, tokens, seen, ints([[0, 0]]), draws)
        accept(draws, records, tokens, seen, progress)
        done += num_right + 1
        assert progress.tolist() == [[done, num_right + 1, expected[done - 1]]]


@pytest.mark.parametrize(
    ("failures", "expected"),
    [([1, 0, 0], [11, 0, 5]), ([0, 1, 0], [11, 1, 5]), ([0, 0, 1], [12, 2, 6])],
)
def test_a_failed_draw_ends_the_drafts(failures, expected):
    rows = [{"drafts_before": j, "drafts_after": 2 - j, "req_index": 1} for j in range(3)]
    draws, progress = ints(list(zip([5, 6, 7], failures, strict=True))), ints([[9] * 5] * 2)
    tokens = StepTokens(ints([4, 5, 6]), ints([10, 11, 12]))
    accept(draws, records_of(rows), tokens, draws.new_zeros(2, 8, dtype=torch.int16), progress)
    assert progress.tolist() == [[9] * 5, [*expected, 9, 9]]


def test_inputs_come_from_the_host_or_from_a_requests_progress():
    progress, tables = ints([[0] * 4, [15, 2, 70, 71]]), ints(range(12)).view(2, 2, 3)
    outline = ints([[1, -1, -1, 0, 1], [1, -2, -2, 0, 1], [0, 9, 33, 100, 0], [-1, 0, 0, 0, 0]])
    out = ints([[-7] * 4] * 8)
    prepare_inputs(outline.T.contiguous(), progress, tables, 16, out, num_queries=2)
    assert out[3:6].T.tolist() == [[17, 1, 1], [0, 0, 0], [0, 0, 0], [0, 0, 0]]
    assert out[[0, 1, 2, 6, 7]].T.tolist() == [
        [70, 15, 15, 3 * 16 + 15, 9 * 16 + 15],
        [71, 16, 16, 4 * 16, 10 * 16],
        [9, 33, 133, 2 * 16 + 1, 8 * 16 + 1],
        [0, 0, 0, -1, -1],
    ]


@pytest.mark.parametrize("sizes", [range(1, 9), range(3, 5)])
def test_ngram_lookup_finds_the_latest_of_the_longest(sizes):
    def expected(tokens):
        for size in reversed(sizes):
            for end in range(len(tokens) - 1, size - 1, -1):
                if tokens[end - size : end] == tokens[-size:]:
                    return (tokens[end:] * 5)[:5]
        return tokens[-1:] * 5

    lengths = [1, 2, 3, 7, 20, 60, 300, 5000]
    history = ints(torch.randint(3, (9, 5001)).tolist())
    drafts = look_up_ngrams(history, ints(range(8, 0, -1)), ints(lengths), sizes, 5)
    assert drafts.tolist() == [expected(history[8 - i, :n].tolist()) for i, n in enumerate(lengths)]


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


def test_alternatives_differ_even_where_few_tokens_are_possible():
    logits = randn(1, VOCAB, dtype=torch.float32).fill_(-torch.inf)
    logits[0, [2, VOCAB - 1]] = 0
    logprobs, _, top_tokens = top_logprobs(logits, ints([VOCAB - 1]), 5)
    [tokens] = top_tokens.tolist()
    assert len(set(tokens)) == 5 and set(tokens[:2]) == {2, VOCAB - 1} and max(tokens) < VOCAB
    assert logprobs.exp()[0].tolist() == pytest.approx([0.5, 0.5, 0.5, 0, 0, 0])

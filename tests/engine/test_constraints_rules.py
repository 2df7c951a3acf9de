"""The rules as the engine meets them: alone, combined, in a batch and when they fail."""

import random
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import llguidance
import numpy as np
import pytest

from grammar_walks import END, TURN, Walker, make_tokenizer, tokens_of
from octavo.constraints import ConstraintManager, mask_filler
from octavo.errors import InvalidRequest
from octavo.messages import EngineRequest, TokenRules

DIGITS = "start: /[0-9]+/"


@pytest.fixture(scope="module")
def walker():
    return Walker(make_tokenizer())


@pytest.fixture
def everything(walker):
    return set(range(walker.vocab_size))


def test_importing_loads_no_heavy_library():
    code = "import sys, octavo.constraints; print({'torch', 'llguidance'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_only_a_grammar_needs_the_vocabulary():
    factory = ConstraintManager(64)
    plain = factory.prepare(EngineRequest(0, [0], 9, rules=TokenRules(allowed_token_ids=[31, 63])))
    assert plain.done()
    factory.fill_masks([plain.result()], bits := np.zeros((1, 2), np.int32))
    assert bits.tolist() == [[-(2**31), -(2**31)]]


def test_min_tokens_bans_the_stop_tokens_for_a_while(walker, everything):
    constraint = walker.start(TokenRules(min_tokens=2), stop=[END, 63])
    for _ in range(2):
        assert constraint.is_active
        assert walker.allowed(constraint) == everything - {END, 63}
        walker.advance(constraint, 40)
    assert not constraint.is_active
    assert walker.allowed(constraint) == everything


@pytest.mark.parametrize("seed", range(20))
def test_rules_without_a_grammar_agree_with_their_definition(walker, seed):
    rng = random.Random(seed)
    pool = [END, 31, 32, 63, 100, walker.vocab_size - 1]
    words = [rng.choices(pool[:4], k=rng.randint(1, 3)) for _ in range(5)]
    min_tokens = rng.randint(0, 5)
    constraint = walker.start(TokenRules(min_tokens, pool, words))
    output = []
    for _ in range(30):
        expected = {
            token
            for token in pool
            if not any([*output, token][-len(word) :] == word for word in words)
            and (token != END or len(output) >= min_tokens)
        }
        assert walker.allowed(constraint) == expected
        output.append(rng.choice(sorted(expected)))
        walker.advance(constraint, output[-1])


def test_a_rule_that_may_bind_later_is_active_now(walker):
    assert walker.start(TokenRules(bad_words=[[40, 41]])).is_active


def test_the_requests_own_stop_tokens_end_a_grammar_where_it_accepts(walker):
    seven = walker.token("7")
    constraint = walker.start(TokenRules(grammar=DIGITS), stop=[TURN, seven])
    assert not walker.allowed(constraint) & {END, TURN, seven}
    walker.advance(constraint, walker.token("1"))
    assert walker.allowed(constraint) & {END, TURN, seven} == {TURN, seven}
    assert not constraint.is_complete
    walker.advance(constraint, TURN)
    assert constraint.is_complete and constraint.error is None


def test_a_stop_token_in_fixed_text_is_spelled_around(walker):
    hello = walker.token("hello")
    constraint = walker.start(TokenRules(grammar='start: "hello world"'), stop=[hello])
    output = []
    while not constraint.is_complete:
        output.append(max(walker.allowed(constraint)))
        assert constraint.error is None
        walker.advance(constraint, output[-1])
    assert hello not in output
    assert walker.tokenizer.decode(output) == "hello world"


def test_a_grammar_completes_without_stop_tokens(walker):
    constraint = walker.start(TokenRules(grammar="start: /[0-9]{1,2}/"), stop=[])
    walker.advance(constraint, walker.token("1"))
    assert END not in walker.allowed(constraint)
    walker.advance(constraint, walker.token("1"))
    assert constraint.is_complete and constraint.error is None


def test_min_tokens_lengthens_a_grammars_output_only_where_it_can(walker):
    only_ones = [END, walker.token("1")]
    rules = TokenRules(4, only_ones, grammar=DIGITS)
    lengths = {len(walker.walk(rules, seed)) for seed in range(20)}
    assert min(lengths) == 4
    assert walker.walk(TokenRules(min_tokens=4, grammar='start: ""'), 0) == ""


def test_fixed_text_is_spelled_with_the_tokens_that_are_allowed(walker):
    letters = [walker.token(letter) for letter in "helo wrd"]
    rules = TokenRules(allowed_token_ids=letters, grammar='start: "hello world"')
    assert walker.walk(rules, 0) == "hello world"


def test_a_grammar_allows_no_token_that_has_no_text(walker):
    allowed = walker.allowed(walker.start(TokenRules(grammar="start: /(?s:.+)/")))
    assert len(allowed) > 200
    assert max(allowed) < len(walker.tokenizer)
    assert not allowed & {END, TURN}


def test_a_tokenizer_may_be_larger_than_the_model():
    walker = Walker(make_tokenizer(), vocab_size=270)
    masks = walker.masks([walker.start(TokenRules(grammar="start: /(?s:.+)/"))])
    assert max(tokens_of(masks[0])) == 269


def test_a_batch_gets_each_requests_own_mask(walker):
    kinds = [TokenRules(grammar='start: /[0-9]+/ "x"+'), TokenRules(min_tokens=9)]
    constraints = [walker.start(kinds[index % 2]) for index in range(80)]
    for index, constraint in enumerate(constraints):
        for character in "1x"[: index % 3]:
            walker.advance(constraint, walker.token(character))
    masks = walker.masks(constraints)
    assert [tokens_of(mask) for mask in masks] == list(map(walker.allowed, constraints))
    assert len({mask.tobytes() for mask in masks}) == 4


def test_a_failure_belongs_to_one_request(walker):
    healthy, strayed = (walker.start(TokenRules(grammar=DIGITS)) for _ in range(2))
    impossible = walker.start(TokenRules(allowed_token_ids=[walker.token("a")], grammar=DIGITS))
    walker.advance(strayed, walker.token("a"))
    masks = walker.masks([healthy, strayed, impossible])
    assert healthy.error is None
    assert "grammar failed" in strayed.error
    assert "no next token" in impossible.error
    assert masks.any(axis=1).all()


def test_a_grammar_that_explodes_fails_without_poisoning_the_cache(walker, monkeypatch):
    low_limits = partial(llguidance.LLParserLimits, max_lexer_states=200)
    monkeypatch.setattr(llguidance, "LLParserLimits", low_limits)
    rules = TokenRules(grammar='start: "b" | "a" /[ab]*a[ab]{20}c/')
    exploding, *waiting = (walker.start(rules, group=3) for _ in range(9))
    rng = random.Random(0)
    walker.advance(exploding, walker.token("a"))
    while exploding.error is None:
        walker.masks([exploding])
        walker.advance(exploding, walker.token(rng.choice("ab")))
    assert "grammar failed" in exploding.error
    for later in [*waiting, walker.start(rules)]:
        assert walker.token("b") in walker.allowed(later)
        assert later.error is None


@pytest.mark.parametrize(("num_choices", "mask_s"), [(1, 0.2), (128, 0.05)])
def test_a_request_that_holds_up_the_batch_fails_alone(walker, monkeypatch, num_choices, mask_s):
    rules = TokenRules(grammar=DIGITS)
    slow = [walker.start(rules, group=1) for _ in range(num_choices)]
    others = [walker.start(rules)] + [walker.start(rules, group=2) for _ in range(20)]
    expected = walker.masks(others)
    slow_matchers, spent_s = {id(each.matcher) for each in slow}, [0.0]

    def fill(matcher, masks, row):
        spent_s[0] += mask_s * (id(matcher) in slow_matchers)
        llguidance.numpy.fill_next_token_bitmask(matcher, masks, row)

    def fill_several(_executor, work, masks):
        for matcher, row in work:
            fill(matcher, masks, row)

    monkeypatch.setattr(walker.factory, "_filler", mask_filler.MaskFiller())
    monkeypatch.setattr(mask_filler, "fill_next_token_bitmask", fill)
    monkeypatch.setattr(mask_filler, "fill_next_token_bitmask_par", fill_several)
    for clock in ("perf_counter", "process_time", "thread_time"):
        monkeypatch.setattr(mask_filler, clock, lambda: spent_s[0])
    for _ in range(2):
        spent_s[0] = 0.0
        masks = walker.masks(slow + others)
        assert spent_s[0] < 1
        assert (masks[num_choices:] == expected).all()
        assert masks.any(axis=1).all()
    assert all("too slow" in each.error for each in slow)
    assert not any(each.error for each in others)


def test_choices_and_prompts_share_their_bad_words_and_allowed_tokens(walker):
    words = [[40 + index % 100] * 200 + [index % 7] for index in range(500)]
    rules = TokenRules(allowed_token_ids=list(range(300)), bad_words=words)
    tracemalloc.start()
    try:
        constraints = [walker.start(rules)]
        for_one, _ = tracemalloc.get_traced_memory()
        constraints += [walker.start(rules) for _ in range(127)]
        for_all, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert for_all < 2 * for_one


@pytest.mark.parametrize(("group", "most"), [(7, 5), (None, 62)])
def test_a_thousand_sequences_share_a_few_compilations(walker, monkeypatch, group, most):
    monkeypatch.setattr("octavo.constraints.compiler._QUICK_S", 60)
    compile_grammar = Mock(wraps=llguidance.LLMatcher)
    monkeypatch.setattr(llguidance, "LLMatcher", compile_grammar)
    request = walker.request(TokenRules(grammar=f'start: "shared{group}"'), group=group)
    futures = [walker.factory.prepare(request) for _ in range(1_000)]
    assert walker.masks([future.result() for future in futures]).any(axis=1).all()
    assert 1 < compile_grammar.call_count <= most


def test_a_cached_grammar_does_not_wait_for_new_ones(walker, monkeypatch):
    walker.start(TokenRules(grammar=DIGITS))
    threads, release = ThreadPoolExecutor(1), threading.Event()
    monkeypatch.setattr(walker.factory._compiler, "_threads", threads)
    blocker = threads.submit(release.wait, 60)
    walker.start(TokenRules(grammar=DIGITS))
    assert not blocker.done()
    release.set()


def test_a_grammar_that_does_not_fit_the_tokenizer_fails_its_future(walker):
    with pytest.raises(InvalidRequest, match="absent"):
        walker.start(TokenRules(grammar="start: <|absent|>"))


@pytest.mark.parametrize(("quick_s", "num_compiles"), [(0, 1), (60, 9)])
def test_only_a_slow_grammar_is_shared_and_it_delays_no_other(
    walker, monkeypatch, quick_s, num_compiles
):
    monkeypatch.setattr("octavo.constraints.compiler._QUICK_S", quick_s)
    slow, release, compiled = f'start: "slow{quick_s}"', threading.Event(), []
    compile_grammar = llguidance.LLMatcher

    def compile_when_released(tokenizer, grammar, **options):
        if grammar.startswith(slow):
            compiled.append(grammar)
            release.wait(60)
        return compile_grammar(tokenizer, grammar, **options)

    monkeypatch.setattr(llguidance, "LLMatcher", compile_when_released)
    waiting = [walker.factory.prepare(walker.request(TokenRules(grammar=slow))) for _ in range(8)]
    assert walker.walk(TokenRules(grammar='start: "quick"'), 0) == "quick"
    assert not any(future.done() for future in waiting)
    release.set()
    assert len({future.result() for future in waiting}) == 8
    assert len(compiled) == num_compiles


def test_a_cancelled_grammar_is_compiled_only_if_another_request_wants_it(walker, monkeypatch):
    threads, release, compiled = ThreadPoolExecutor(1), threading.Event(), []
    compile_grammar = llguidance.LLMatcher

    def recorded(tokenizer, grammar, **options):
        compiled.append(grammar.split('"')[1])
        return compile_grammar(tokenizer, grammar, **options)

    monkeypatch.setattr(llguidance, "LLMatcher", recorded)
    monkeypatch.setattr(walker.factory._compiler, "_threads", threads)
    threads.submit(release.wait, 60)
    rules = [TokenRules(grammar=f'start: "{word}"') for word in ("left", "wanted", "wanted")]
    *cancelled, wanted = (walker.factory.prepare(walker.request(each)) for each in rules)
    assert all(future.cancel() for future in cancelled)
    release.set()
    assert walker.token("w") in walker.allowed(wanted.result())
    assert set(compiled) == {"wanted"}


def thinking_rules(walker, is_open=False, **fields):
    return TokenRules(
        think_start=None if is_open else walker.token("<think>"),
        think_end=walker.encode("</think>"),
        think_gap=[walker.token("\n")],
        **fields,
    )


def test_a_grammar_waits_for_the_end_of_thinking(walker, everything):
    digits = walker.allowed(walker.start(TokenRules(grammar=DIGITS)))
    constraint = walker.start(thinking_rules(walker, grammar=DIGITS))
    for text, expected in [
        ("<think>", digits | {walker.token("<think>")}),
        ("hello", everything - {END}),
        ("</think>", everything - {END}),
        ("\n", digits | {walker.token("\n")}),
        ("1", digits),
    ]:
        assert walker.allowed(constraint) == expected
        walker.advance(constraint, walker.token(text))
    assert walker.allowed(constraint) == digits | {END}


def test_a_model_may_answer_without_thinking(walker):
    constraint = walker.start(thinking_rules(walker, grammar=DIGITS))
    walker.advance(constraint, walker.token("1"))
    assert walker.token("<think>") not in walker.allowed(constraint)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("budget", [0, 3])
def test_the_budget_forces_the_end_of_thinking(walker, everything, budget, is_open):
    constraint = walker.start(thinking_rules(walker, is_open, thinking_token_budget=budget))
    for token in walker.encode("" if is_open else "<think>") + [40] * budget:
        assert constraint.is_active
        assert walker.allowed(constraint) == everything
        walker.advance(constraint, token)
    assert walker.allowed(constraint) == {walker.token("</think>")}
    walker.advance(constraint, walker.token("</think>"))
    assert not constraint.is_active


def test_the_budget_finishes_an_end_marker_that_was_begun(walker):
    constraint = walker.start(TokenRules(think_end=[40, 41, 42], thinking_token_budget=2))
    walker.advance(constraint, 50)
    walker.advance(constraint, 40)
    for token in (41, 42):
        assert walker.allowed(constraint) == {token}
        walker.advance(constraint, token)
    assert not constraint.is_active

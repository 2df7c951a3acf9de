"""Speculative decoding: after each step, guess the tokens that the next one will verify.

speculator  joins a proposer to the model runner
proposer    what every way of guessing is given
chain       runs a drafter once for each draft
block       runs DFlash once for all drafts
ngram       looks drafts up in the request's own tokens
taps        copies the hidden states that a drafter reads
synthetic   made-up acceptance, for benchmarks
drafters/   the models

Verifying needs nothing from here: a decode simply has more than one token. The number of drafts
is chosen in `octavo.scheduling.drafts`.
"""

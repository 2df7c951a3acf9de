"""How far each request has come. Only the device knows this for the step in flight.

`progress` is int32 [requests, DRAFTS + the most drafts], with these columns.
"""

from octavo_kernels.language import tl

NUM_COMPUTED = 0  # which is also the position of the last token
NUM_SAMPLED = 1  # in the latest step: the accepted drafts and one more, or 0 if the draw failed
LAST_TOKEN = 2
DRAFTS = 3  # the guesses at the tokens after the last one

NUM_COMPUTED_AT, NUM_SAMPLED_AT, LAST_TOKEN_AT = map(
    tl.constexpr, (NUM_COMPUTED, NUM_SAMPLED, LAST_TOKEN)
)

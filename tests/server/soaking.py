"""Seeded waves of mixed requests, each of which knows what its answer must be."""

import asyncio
import json
import random
import re
from collections import Counter

import aiohttp

from server.serving import PATIENCE_S
from server.speaking import CITY, TOOLS

CONTEXT, QUEUE = 256, 48
# So small that sequences wait, are chunked and are preempted all the time.
FLAGS = [
    f"--max-model-len={CONTEXT}",
    f"--max-num-queued-reqs={QUEUE}",
    "--max-num-seqs=24",
    "--max-num-batched-tokens=128",
    "--block-size=16",
    "--num-gpu-blocks-override=32",
]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"

_CALM, _OVERLOAD = 16, 64  # clients at once, with up to 2 choices each
_PREFIXES = [[token] * length for token, length in enumerate((0, 0, 15, 40, 70, 200), 20)]
_SAMPLING = [
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.5, "top_k": 5, "seed": 1},
    {"temperature": 1.0, "min_p": 0.1},
    {"presence_penalty": 1.0, "repetition_penalty": 1.3},
    {"logit_bias": {"7": 5}, "priority": -1},
    {"min_tokens": 1, "bad_words": ["fox"]},
    {"stop": ["e", "the"], "priority": 1},
]
_EXTRAS = [{"n": 2}, {"logprobs": 3}, {"echo": True, "logprobs": 1}, {"cache_salt": "s"}, {}, {}]
# Its choices outgrow the pool, so that preemption does not depend on the clients' timing.
_CROWD = {"prompt": [5], "n": 12, "max_tokens": 60, "ignore_eos": True}
_BAD = [
    (COMPLETIONS, b'{"prompt": [1, 2', 400),
    (COMPLETIONS, b'{"prompt": "\xff"}', 400),
    (COMPLETIONS, b"[" * 1000, 400),
    (COMPLETIONS, {"prompt": [512]}, 400),
    (COMPLETIONS, {"prompt": "word " * 4000}, 400),
    (COMPLETIONS, {"prompt": [5] * 20_000}, 400),
    (COMPLETIONS, {"prompt": "a", "temperature": -1, "stream": True}, 400),
    (COMPLETIONS, {"prompt": "a", "guided_regex": "("}, 400),
    (COMPLETIONS, {"prompt": "a", "guided_choice": ["yes", "no"], "allowed_token_ids": [0]}, 400),
    (COMPLETIONS, {"prompt": "a", "model": "other"}, 404),
    (CHAT, {"messages": [{"role": "wizard", "content": "Hello"}]}, 400),
    ("/v1/nothing", {}, 404),
]
_ENDINGS = {
    "/v1/messages": '"message_stop"',
    "/v1/responses": r'"response\.(completed|incomplete)"',
}


class Soak:
    def __init__(self, server, seed):
        self.outcomes = Counter()
        self._url = f"http://127.0.0.1:{server.port}"
        self._rng = random.Random(seed)
        # Greedy answers from the idle server, which no load may change.
        probes = [{"prompt": [*prefix, 5], "max_tokens": 4} for prefix in _PREFIXES[1:]]
        self._probes = [(body, _text(server.call(COMPLETIONS, body)[1])) for body in probes]

    def wave(self, num_requests, overloads):
        """Raises at the first answer that is wrong, or that does not come."""
        opening = [(COMPLETIONS, _CROWD, 200)] if overloads else []
        cases = iter(opening + [self._case() for _ in range(num_requests - len(opening))])

        async def client(session):
            for case in cases:
                self.outcomes[await self._send(session, overloads, *case)] += 1

        async def clients():
            async with aiohttp.ClientSession(
                self._url, timeout=aiohttp.ClientTimeout(PATIENCE_S)
            ) as session:
                count = _OVERLOAD if overloads else _CALM
                await asyncio.gather(*(client(session) for _ in range(count)))

        asyncio.run(clients())

    async def _send(self, session, overloads, path, body, expected):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        if isinstance(expected, float):  # seconds after which the client leaves
            try:
                async with asyncio.timeout(expected):
                    await self._send(session, overloads, path, body, 200)
            except TimeoutError:
                return "left"
            return "too quick to leave"
        async with session.post(path, data=content) as response:
            text = await response.text()
        if response.status == 503 and overloads:
            assert response.headers["retry-after"] and "queue is full" in text
            return "overload"
        assert response.status == (expected if isinstance(expected, int) else 200), (body, text)
        if response.status != 200:
            return "refused"
        if response.content_type == "text/event-stream":
            assert '"error":{' not in text, (body, text)
            assert re.search(_ENDINGS.get(path, r"\[DONE\]\n\n$"), text), (body, text)
        else:
            answer = json.loads(text)
            assert expected == 200 or expected(answer), (body, answer)
        return "answered"

    def _case(self):
        """A path, a body, and what is expected: a status, a check, or a time to leave."""
        kinds = {
            self._tokens: 40,
            self._conversation: 20,
            self._constrained: 8,
            self._probe: 8,
            self._leaving: 12,
            self._tokenizing: 2,
            lambda: self._rng.choice(_BAD): 10,
        }
        return self._rng.choices(list(kinds), list(kinds.values()))[0]()

    def _sampled(self):
        rng = self._rng
        return rng.choice(_SAMPLING) | {
            "max_tokens": rng.randint(1, 4),
            "stream": rng.random() < 0.5,
        }

    def _tokens(self):
        rng = self._rng
        prefix = rng.choice(_PREFIXES)
        # Half of them end with a block, so that their answers need one more.
        length = rng.choice([rng.randint(1, 20), 16 - len(prefix) % 16])
        prompt = prefix + rng.choices(range(512), k=length)
        body = self._sampled() | rng.choice(_EXTRAS) | {"prompt": prompt, "ignore_eos": True}
        if "echo" in body:  # a prompt's logprobs cannot come from the cache
            body["prompt"] = prompt[-20:]
        total = body["max_tokens"] * body.get("n", 1)
        return (
            COMPLETIONS,
            body,
            200 if "stop" in body else lambda answer: answer["usage"]["completion_tokens"] == total,
        )

    def _conversation(self):
        rng, body = self._rng, self._sampled()
        messages = [{"role": "user", "content": f"Café {rng.randrange(1000)}"}]
        path = rng.choice([CHAT, CHAT, "/v1/messages", "/v1/responses"])
        if path == "/v1/responses":
            return path, body | {"input": messages, "max_output_tokens": body["max_tokens"]}, 200
        if path == CHAT and rng.random() < 0.1:
            body |= {"tools": TOOLS[:1], "tool_choice": "required"}
        return path, body | {"messages": messages}, 200

    def _constrained(self):
        rng = self._rng
        # A few are new, so that the caches of grammars turn over.
        number = rng.randrange(10**6) if rng.random() < 0.03 else 0
        rule, pattern = rng.choice(
            [
                ({"guided_choice": ["yes", "no"]}, "yes|no"),
                ({"guided_regex": f"[a-c]{{2}}{number}"}, f"[a-c]{{2}}{number}"),
                ({"guided_json": {"type": "integer", "minimum": 1, "maximum": 9}}, "[1-9]"),
                ({"guided_json": CITY["properties"]["city"]}, '"Oslo"|"Zürich"'),
            ]
        )
        body = rule | {"prompt": "Say", "temperature": 1.0, "max_tokens": 12}
        return COMPLETIONS, body, lambda answer: re.fullmatch(pattern, _text(answer))

    def _probe(self):
        body, text = self._rng.choice(self._probes)
        return COMPLETIONS, body, lambda answer: _text(answer) == text

    def _leaving(self):
        path, body, _ = self._rng.choice([self._tokens, self._conversation, self._constrained])()
        return path, body | {"max_tokens": 30}, self._rng.choice([0.001, 0.005, 0.02, 0.05])

    def _tokenizing(self):
        body = {"prompt": "word " * self._rng.randint(1, 100)}
        return "/tokenize", body, lambda answer: answer["count"] == len(answer["tokens"]) > 1


def _text(answer):
    return answer["choices"][0]["text"]

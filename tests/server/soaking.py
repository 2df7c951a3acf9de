"""Seeded waves of mixed requests, each of which knows what its answer must be."""

import asyncio
import json
import random
import re
from collections import Counter
from itertools import cycle, product

import aiohttp
import numpy as np

from server.busy_servers import ADAPTERS, IMAGES, POOLING_PATHS, showing
from server.serving import PATIENCE_S
from server.speaking import CITY, TOOLS
from tiny_pooling import texts_of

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
_SCORED = {"echo": True, "logprobs": 1, "prompt_logprobs": 1}
_EXTRAS = [{"n": 2}, {"logprobs": 3}, _SCORED, {"cache_salt": "s"}, {}, {}]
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
_MODELS = None, None, *ADAPTERS[:2]
_CHANGING = "changing"  # an adapter's name, which comes, goes and changes its weights under load
_PROBES = [*((*prefix, 5) for prefix in _PREFIXES[1:]), *range(len(IMAGES))]
_DOCUMENTS = [start + end for start in texts_of(20, 30, 40, 50) for end in (" a", " fox", "")]
_RELOAD = "/collective_rpc"
# What trainers do. No client may notice any of it, unless it is the first or the second.
_ROUNDS = [
    ["/pause", "/resume"],
    ["/sleep?mode=keep", "/wake_up"],
    ["/reset_prefix_cache", "/reset_prefix_cache?reset_running_requests=true"],
    ["/pause?mode=keep&clear_cache=false", "/resume"],
    ["/pause?mode=wait", "/sleep", "/wake_up", "/resume"],
    ["/pause?mode=keep", "/sleep?level=2&mode=keep", "/wake_up", _RELOAD, "/resume"],
    [_RELOAD],
]
_ENDINGS = {
    "/v1/messages": '"message_stop"',
    "/v1/responses": r'"response\.(completed|incomplete)"',
}


class Soak:
    def __init__(self, busy, seed):
        self.outcomes = Counter()
        self._busy, self._judge, self._rng = busy, busy.judge, random.Random(seed)
        self._rounds = cycle(product(_ROUNDS, (busy.generator, busy.embedder)))
        self._upsets = Counter()  # by server: odd during a round that clients may notice
        self._vocabulary = [each for each in range(512) if each != busy.judge.image_token]
        for name in (ADAPTERS[1], _CHANGING):
            assert busy.generator.call(*self._loading(name, ADAPTERS[1]))[0] == 200
        for index in range(len(IMAGES)):  # New ones that came together would start processes.
            assert busy.generator.call(CHAT, {"messages": [showing(CHAT, index)]})[0] == 200

    def wave(self, num_requests, overloads):
        """Raises at the first answer that is wrong, or that does not come."""
        opening = [(COMPLETIONS, _CROWD, 200)] if overloads else []
        cases = opening + [self._case() for _ in range(num_requests - len(opening))]
        self.outcomes += self._run(cases, overloads)

    def check_answers(self):
        """The outcomes of some requests whose answers transformers knows."""
        return {*self._run([kind() for kind in (self._probe, self._pooled) * 8], overloads=False)}

    def _run(self, cases, overloads):
        outcomes, cases, trainer = Counter(), iter(cases), asyncio.Lock()

        async def client(session):
            for case in cases:
                if callable(case):
                    async with trainer:
                        outcome = await case(session)
                else:
                    outcome = await self._send(session, overloads, *case)
                outcomes[outcome] += 1

        async def clients():
            async with aiohttp.ClientSession(
                headers={"authorization": f"Bearer {self._busy.generator.key}"},
                timeout=aiohttp.ClientTimeout(PATIENCE_S),
            ) as session:
                count = _OVERLOAD if overloads else _CALM
                await asyncio.gather(*(client(session) for _ in range(count)))

        asyncio.run(clients())
        return outcomes

    async def _train(self, session):
        paths, server = next(self._rounds)
        is_noticed = paths in _ROUNDS[:2]
        self._upsets[server] += is_noticed
        for path in paths:
            body = {"method": "reload_weights"} if path == _RELOAD else None
            assert await _post(session, server, path, body) == 200, path
        self._upsets[server] += is_noticed
        return "trained"

    async def _change_adapter(self, session):
        if self._rng.random() < 0.2:
            call = "/v1/unload_lora_adapter", {"lora_name": _CHANGING}
            assert await _post(session, self._busy.generator, *call) in (200, 404)
        else:
            call = self._loading(_CHANGING, self._rng.choice(ADAPTERS[1:]))
            assert await _post(session, self._busy.generator, *call) == 200
        return "adapted"

    def _loading(self, name, adapter):
        body = {"lora_name": name, "lora_path": self._busy.adapters[adapter], "load_inplace": True}
        return "/v1/load_lora_adapter", body

    async def _send(self, session, overloads, path, body, expected):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        if isinstance(expected, float):  # seconds after which the client leaves
            try:
                async with asyncio.timeout(expected):
                    await self._send(session, overloads, path, body, 200)
            except TimeoutError:
                return "left"
            return "too quick to leave"
        server = self._busy.embedder if path in POOLING_PATHS else self._busy.generator
        upsets = self._upsets[server]
        async with session.post(_url(server, path), data=content) as response:
            text = await response.text()
        if found := re.search('"abort"|aborted by a pause|is asleep', text):
            assert upsets % 2 or upsets < self._upsets[server], (body, text)
            return "asleep" if "asleep" in found[0] else "aborted"
        if response.status == 404 and f"{_CHANGING!r} does not exist" in text:
            return "unloaded"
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
        """A path, a body, and what is expected: a status, a check, or a time to leave.

        Or else a function that acts on a server, one of them at a time.
        """
        kinds = {
            self._tokens: 25,
            self._conversation: 15,
            self._constrained: 6,
            self._probe: 15,
            self._pooled: 15,
            lambda: self._train: 2.5,
            lambda: self._change_adapter: 2.5,
            self._leaving: 12,
            self._tokenizing: 2,
            lambda: self._rng.choice(_BAD): 7,
        }
        return self._rng.choices(list(kinds), list(kinds.values()))[0]()

    def _sampled(self):
        rng = self._rng
        return rng.choice(_SAMPLING) | {
            "max_tokens": rng.randint(1, 4),
            "stream": rng.random() < 0.5,
            "model": rng.choice([*_MODELS, _CHANGING]),
        }

    def _tokens(self):
        rng = self._rng
        prefix = rng.choice(_PREFIXES)
        # Half of them end with a block, so that their answers need one more.
        length = rng.choice([rng.randint(1, 20), 16 - len(prefix) % 16])
        prompt = prefix + rng.choices(self._vocabulary, k=length)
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
        if rng.random() < 0.3:
            messages.insert(rng.randrange(2), showing(path, rng.randrange(len(IMAGES))))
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
        """No load may change a greedy answer, or its logprobs."""
        prompt, model = self._rng.choice(_PROBES), self._rng.choice([*_MODELS, _CHANGING])
        body = {"model": model, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
        if is_image := isinstance(prompt, int):
            body |= {"messages": [showing(CHAT, prompt)], "add_special_tokens": True}
        else:
            body["prompt"] = prompt

        def is_right(answer):
            [choice] = answer["choices"]
            found, tokens = choice["logprobs"], tuple(choice["token_ids"])
            found = (
                [x["logprob"] for x in found["content"]] if is_image else found["token_logprobs"]
            )
            return len(tokens) == 6 and any(
                np.allclose(found * 2, self._judge.logprobs(each, prompt, tokens), 0, 1e-3)
                for each in (ADAPTERS[1:] if model == _CHANGING else [model])
            )

        path, logprobs = (CHAT, True) if is_image else (COMPLETIONS, 0)
        return path, body | {"logprobs": logprobs}, is_right

    def _pooled(self):
        texts = self._rng.sample(_DOCUMENTS, self._rng.randint(2, 3))
        query, *others = vectors = np.array([*map(self._judge.embedding, texts)])
        pair, scores = {"documents": texts[1:]}, others @ query
        path, body, items, field, expected = self._rng.choice(
            [
                ("/v1/embeddings", {"input": texts}, "data", "embedding", vectors),
                ("/v1/score", pair | {"queries": texts[0]}, "data", "score", scores),
                ("/v1/rerank", pair | {"query": texts[0]}, "results", "relevance_score", scores),
            ]
        )

        def is_right(answer):
            found = {each["index"]: each[field] for each in answer[items]}
            return np.allclose([found[index] for index in range(len(expected))], expected, 0, 1e-4)

        return path, body, is_right

    def _leaving(self):
        kinds = self._tokens, self._conversation, self._constrained, self._pooled
        path, body, _ = self._rng.choice(kinds)()
        return path, body | {"max_tokens": 30}, self._rng.choice([0.001, 0.005, 0.02, 0.05])

    def _tokenizing(self):
        body = {"prompt": "word " * self._rng.randint(1, 100)}
        return "/tokenize", body, lambda answer: answer["count"] == len(answer["tokens"]) > 1


def _url(server, path):
    return f"http://127.0.0.1:{server.port}{path}"


async def _post(session, server, path, body):
    async with session.post(_url(server, path), json=body) as response:
        return response.status


def _text(answer):
    return answer["choices"][0]["text"]

"""Requests made from a server's own OpenAPI schema: some valid, and some spoiled on purpose."""

import copy
import json
import random
import re
from collections import Counter, defaultdict
from urllib.parse import quote, urlencode

from server.busy_servers import ADAPTERS, showing
from server.described import Description

_SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", 1]}}, "required": ["city"]}
_FUNCTION = {"name": "f", "parameters": _SCHEMA}
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"city": 1}'}}
_TAG = {"structures": [{"begin": "<f>", "schema": _SCHEMA, "end": "</f>"}], "triggers": ["<f"]}
_USER = {"role": "user", "content": [{"type": "text", "text": "Hello"}]}
# Values that pass, for fields whose schema says too little to get past the first check.
_PLAUSIBLE = {
    "model": [None, ADAPTERS[0], ADAPTERS[0], "x"],
    "lora_name": ["x", "y"],
    "method": ["reload_weights"],
    "level": [1, 2],
    "tags": [["weights"], ["kv_cache"], []],
    "name": ["f"],
    "messages": [
        [_USER],
        [_USER, {"role": "assistant", "content": "Well"}],
        [_USER, {"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool", "content": "1"}],
    ],
    "tools": [[{"type": "function", "function": _FUNCTION, "input_schema": _SCHEMA, **_FUNCTION}]],
    "arguments": ['{"city": "Oslo"}'],
    "chat_template_kwargs": [{"enable_thinking": True}],
    "logit_bias": [{"5": 100, "2": -100}],
    "structural_tag": [_TAG],
    "guided_grammar": ['root ::= "a" root?', 'start: "a" /[0-9]+/'],
    **{name: [_SCHEMA] for name in ("schema", "parameters", "input_schema", "json", "guided_json")},
    **{name: [value] for name, value in _TAG.items()},
}
_FAVOURED = ("stream", "tools", "tool_choice", "prompt", "model")
# For a route's first bodies. The schema cannot require one of several fields.
_NEEDED = "input", "queries", "documents", "model"
_IMAGE_FIELDS = {
    "/v1/chat/completions": "messages",
    "/v1/messages": "messages",
    "/v1/responses": "input",
}
_TRAINERS = "/pause", "/resume", "/sleep", "/wake_up", "/reset_prefix_cache", "/collective_rpc"
_ORDINARY = {
    "null": [None],
    "boolean": [True, False],
    "integer": [0, 1, 2, 3, 5],
    "number": [0, 0.01, 0.5, 1, 2],
    "string": ["a", "Hello there", "é🙂", "<think>", "<|im_end|>", "[a-c]+", "\n"],
}
_EXTREME = {
    "integer": [
        -1,
        -2,
        20,
        21,
        511,
        512,
        1024,
        2**31 - 1,
        2**31,
        2**63 - 1,
        2**63,
        -(2**63),
        2**64,
    ],
    "number": [-2, -0.0, 5e-324, 1e-40, 1e-6, 1e-5, 0.99999999999, 100, 1e39, 1e308, 10**400],
    "string": ["", " ", "\x00", "\r\n", "\ud800", "\\ud800", "nan", "{{ 1 }}", "(", "a" * 5000],
}
_MISFITS = [None, True, [], {}, [[]], [None], [{}], {"": {}}, float("nan"), float("inf")]
_MISFITS += ['{"\\ud800": "\\ud800"}', '{"a": NaN}', '{"$ref": "#"}', {"$ref": "#"}, "9" * 5000]
# Around the limits of llguidance, of a body and of Python's recursion.
_DEPTHS = [40, 130, 245, 250, 330, 490, 960, 975, 990, 5000, 100_000]


class Fuzzer:
    def __init__(self, server, seed, **plausible):
        self._server, self._plausible = server, _PLAUSIBLE | plausible
        self._rng = random.Random(seed)
        self._description = Description(server)
        self._paths = self._description.paths
        self.accepted = defaultdict(list)
        self.statuses = {path: Counter() for path in self._paths}

    def faults(self, num_rounds, paths=None):
        """Calls each route once a round. Yields each request that the server mishandled."""
        paths = paths or [each for each in self._paths if each not in _TRAINERS]
        for number in range(num_rounds):
            for template in paths:
                yield from self._call(template)
            if number % 4 == 3:
                yield from self._train_beside([each for each in paths if self._may_repeat(each)])

    def _may_repeat(self, path):
        """A race between two changes of an adapter would make each run differ."""
        return self.accepted[path] and "lora" not in path

    def _train_beside(self, paths):
        """Makes a trainer's calls in any order while requests are open, and then undoes them."""
        server = self._server
        bodies = {path: self._rng.choice(self.accepted[path]) for path in paths}
        open_ = {path: server.send(path, _written(body)) for path, body in bodies.items()}
        for template in self._rng.choices(_TRAINERS, k=8):
            yield from self._call(template)
        for path in ("/wake_up", "/collective_rpc", "/resume"):
            assert server.call(path, {"method": "reload_weights"})[0] == 200
        for path, connection in open_.items():
            response = connection.getresponse()
            status, answer = response.status, server.read(response)
            connection.close()
            if not (status == 503 and re.search("asleep|lacks the|by a pause", str(answer))):
                yield from self._judge(path, path, bodies[path], status, answer)

    def _call(self, template):
        [(method, operation)] = self._paths[template].items()
        path = re.sub("{.*}", quote(self._rng.choice(_ORDINARY["string"])), template)
        body = self._body(path) if "requestBody" in operation else None
        content = self._encode(body or {}) if method == "post" else None
        status, answer = self._server.call(path := path + self._query(operation), content)
        self.statuses[template][status] += 1
        yield from (faults := [*self._judge(template, path, body, status, answer)])
        if body and status == 200 and not faults:
            self.accepted[template].append(body)

    def _judge(self, template, path, body, status, answer):
        misfit = self._description.misfit(template, status, answer)
        if fault := _fault(body, status, answer) or misfit:
            yield path, body, status, fault

    def _query(self, operation):
        query = {
            each["name"]: self._valid(each["schema"], each["name"])
            for each in operation.get("parameters", ())
            if each["in"] == "query" and self._rng.random() < 0.7
        }
        if query and self._rng.random() < 0.2:
            self._spoil(query)
        return f"?{urlencode(query, doseq=True, errors='surrogatepass')}" if query else ""

    def _body(self, path):
        """Mostly builds on one that was accepted, as few fresh ones get past every check."""
        rng, accepted = self._rng, self.accepted[path]
        schema = self._description.body(path)
        fields = schema["properties"]
        if accepted and rng.random() < 0.8:
            body = copy.deepcopy(rng.choice(accepted))
        else:
            body = {name: self._valid(fields[name], name) for name in schema.get("required", [])}
        names = rng.choices(list(fields), k=rng.randint(1, 2))
        names += [name for name in _FAVOURED if name in fields and rng.random() < 0.15]
        names += [] if accepted else [name for name in _NEEDED if name in fields]
        body |= {name: self._valid(fields[name], name) for name in names}
        if path in _IMAGE_FIELDS and rng.random() < 0.2:
            body[_IMAGE_FIELDS[path]] = [copy.deepcopy(showing(path, rng.randrange(2)))]
        if rng.random() < 0.4:
            self._spoil(body)
        return body

    def _encode(self, body):
        content = _written(body)
        if self._rng.random() < 0.03:
            at = self._rng.randrange(len(content))
            return content[:at] + self._rng.choice([b"", b"\xff" + content[at:]])
        return content

    def _valid(self, schema, name=None):
        rng = self._rng
        if name in self._plausible and rng.random() < 0.8:
            return copy.deepcopy(rng.choice(self._plausible[name]))
        schema = self._description.resolve(schema) if isinstance(schema, dict) else {}
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return self._valid(rng.choice([each for each in options if each.get("type") != "null"]))
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return rng.choice(schema["enum"])
        kind = schema.get("type") or rng.choice(list(_ORDINARY))
        if kind == "array":
            return [self._valid(schema.get("items", {})) for _ in range(rng.randint(1, 3))]
        if kind == "object":
            fields = schema.get("properties", {"1": schema.get("additionalProperties", {})})
            chosen = rng.sample(list(fields), min(len(fields), rng.randint(1, 4)))
            return {
                key: self._valid(fields[key], key) for key in schema.get("required", []) + chosen
            }
        is_extreme = kind in _EXTREME and rng.random() < 0.15
        return rng.choice((_EXTREME if is_extreme else _ORDINARY)[kind])

    def _spoil(self, body):
        rng = self._rng
        holder, key = rng.choice(list(_places(body)))
        draw = rng.random()
        if draw < 0.1:
            del holder[key]
        elif draw < 0.3:
            holder[key] = f"nested {rng.choice(_DEPTHS)} {rng.choice(['list', 'object', 'text'])}"
        else:
            holder[key] = copy.deepcopy(rng.choice(rng.choice([_MISFITS, *_EXTREME.values()])))


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _written(body):
    """`json` could not write the deep values itself."""
    return re.sub(r'"nested (\d+) (\w+)"', _nested, json.dumps(body)).encode()


def _nested(match):
    depth, kind = int(match[1]), match[2]
    if kind == "list":
        return "[" * depth + "]" * depth
    text = '{"items":' * depth + "{}" + "}" * depth
    return json.dumps(text) if kind == "text" else text


def _fault(body, status, answer):
    if status >= 500:
        return answer
    if not isinstance(answer, str) or not answer.startswith(("data: ", "event: ")):
        return None
    lines = re.findall(r"^data: (.*)$", answer, re.MULTILINE)
    events = [json.loads(line) for line in lines if line != "[DONE]"]
    if errors := [event["error"] for event in events if "error" in event]:
        # Only running can show that the tokens a client allows do not get through its grammar.
        narrows = body.get("allowed_token_ids") or body.get("bad_words")
        return None if narrows and "allow no next token" in errors[0]["message"] else errors[0]
    endings = ("message_stop", "response.completed", "response.incomplete")
    return None if lines[-1] == "[DONE]" or events[-1].get("type") in endings else "cut off"

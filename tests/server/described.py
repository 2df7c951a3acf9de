"""Holds a server to its own `/openapi.json`, with the jsonschema library as the judge."""

import json
import re

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match


class Description:
    def __init__(self, server):
        self.document = server.call("/openapi.json")[1]
        self.paths = self.document["paths"]

    def resolve(self, schema):
        name = schema.get("$ref", "").rpartition("/")[2]
        return self.document["components"]["schemas"].get(name, schema)

    def body(self, path):
        content = self.paths[path]["post"]["requestBody"]["content"]
        return self.resolve(content["application/json"]["schema"])

    def misfit(self, path, status, answer):
        """Why an answer, parsed or as the text of a stream, is not as described. None if it is."""
        (operation,) = self.paths[path].values()
        if str(status) not in operation["responses"]:
            return f"{status} is not described"
        if not isinstance(answer, str):
            kind, values = "application/json", [answer]
        else:
            kind, values = "text/event-stream", events_in(answer)
        for value in values:
            schema = operation["responses"][str(status)]["content"][kind]["schema"]
            validator = Draft202012Validator(schema | {"components": self.document["components"]})
            if error := best_match(validator.iter_errors(value)):
                return f"{error.json_path}: {error.message:.300}"
        return None


def events_in(stream):
    lines = re.findall(r"^data: (.*)$", stream, re.MULTILINE)
    return [json.loads(line) for line in lines if line != "[DONE]"]

"""Holds a job's requests, and the places of their results, in a temporary file.

So memory does not grow with the job, and the input may be a pipe or may change meanwhile.
"""

import sqlite3
from collections.abc import Iterator

from octavo_server.batch.lines import Request

Span = tuple[int, int]  # a result's offset and length in the output

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE requests (number INTEGER PRIMARY KEY, custom_id, url, body, problem);
CREATE TABLE ids (custom_id PRIMARY KEY, number, digest) WITHOUT ROWID;
CREATE TABLE spans (number INTEGER PRIMARY KEY, start, length);
CREATE TABLE held (number INTEGER PRIMARY KEY, result);
"""


class Ledger:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a file that has no name, and ends with the process
        self._database.executescript(_SCHEMA)
        self._run = self._database.execute
        self.num_requests = 0

    def close(self) -> None:
        self._database.close()

    def add(self, request: Request) -> None:
        """Of the requests with one `custom_id`, only the first will run."""
        if not request.problem:
            row = request.custom_id, request.number, request.digest
            if not self._run("INSERT OR IGNORE INTO ids VALUES (?, ?, ?)", row).rowcount:
                [first] = self._run(
                    "SELECT number FROM ids WHERE custom_id = ?", row[:1]
                ).fetchone()
                problem = f"custom_id must be unique, and line {first} has the same one."
                request = Request(request.number, request.custom_id, problem=problem)
        self._run("INSERT INTO requests VALUES (?, ?, ?, ?, ?)", request)
        self.num_requests += 1

    def find(self, custom_id: bytes, digest: str) -> int | None:
        """The number of that request."""
        query = "SELECT number FROM ids WHERE custom_id = ? AND digest = ?"
        row = self._run(query, (custom_id, digest)).fetchone()
        return row[0] if row else None

    def unanswered(self) -> Iterator[Request]:
        query = "SELECT * FROM requests WHERE number NOT IN (SELECT number FROM spans)"
        return map(Request._make, self._run(f"{query} ORDER BY number"))

    def numbers(self) -> Iterator[int]:
        return (number for [number] in self._run("SELECT number FROM requests ORDER BY number"))

    def place(self, number: int, span: Span) -> bool:
        """Returns false if the request has a result already."""
        query = "INSERT OR IGNORE INTO spans VALUES (?, ?, ?)"
        return bool(self._run(query, (number, *span)).rowcount)

    def spans(self) -> Iterator[Span]:
        """In the input's order."""
        return self._run("SELECT start, length FROM spans ORDER BY number")

    def forget_places(self) -> None:
        self._run("DELETE FROM spans")

    def hold(self, number: int, result: bytes) -> None:
        self._run("INSERT INTO held VALUES (?, ?)", (number, result))

    def release(self, number: int | None) -> bytes | None:
        row = self._run("SELECT result FROM held WHERE number = ?", (number,)).fetchone()
        self._run("DELETE FROM held WHERE number = ?", (number,))
        return row[0] if row else None

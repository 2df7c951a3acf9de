"""Joins the replicas' metrics into one page, on which the label `engine` tells them apart."""

import re
from collections.abc import Mapping

_NAME_AND_ENGINE = re.compile(r'([\w:]+)(?:\{(?:engine="0",?)?(.*)\})? ')


def join_metrics(pages: Mapping[int, str]) -> str:
    """Takes each replica's page by its rank. Prometheus wants a family's samples together."""
    families: dict[str, list[str]] = {}
    for rank, page in sorted(pages.items()):
        for family in f"\n{page}".split("\n# HELP ")[1:]:
            meaning, kind, *samples = family.rstrip("\n").split("\n")
            lines = families.setdefault(kind, [f"# HELP {meaning}", kind])
            lines += (_labelled(sample, rank) for sample in samples)
    return "".join(f"{line}\n" for lines in families.values() for line in lines)


def _labelled(sample: str, rank: int) -> str:
    match = _NAME_AND_ENGINE.match(sample)
    assert match, sample
    labels = ",".join(filter(None, [f'engine="{rank}"', match[2]]))
    return f"{match[1]}{{{labels}}} {sample[match.end() :]}"

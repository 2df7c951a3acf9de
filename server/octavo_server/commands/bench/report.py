"""Prints and saves the results of `bench engine` and `bench kernels`."""

import json
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table

from octavo.bench import BenchError
from octavo_kernels.bench.hardware import Ceilings


class Result(NamedTuple):
    name: str
    value: float
    unit: str
    limit: float  # in the same unit
    share_of_limit: float


def report(results: list[Result], ceilings: Ceilings, file_name: str | None) -> None:
    numbers = [Column(name, justify="right") for name in ("measured", "limit", "share")]
    table = Table("", *numbers, box=None)
    for name, value, unit, limit, share in results:
        table.add_row(name, f"{value:,.1f} {unit}", f"{limit:,.1f}", f"{share:.0%}")
    console = Console(markup=False, highlight=False)
    console.print(
        f"{ceilings.device_name}: reads {ceilings.bytes_per_s / 1e9:,.0f} GB/s, "
        f"multiplies {ceilings.flop_per_s / 1e12:,.2f} TFLOP/s"
    )
    console.print(table)
    if file_name is not None:
        saved = {"version": 1, **ceilings._asdict(), "results": [row._asdict() for row in results]}
        try:
            Path(file_name).write_text(json.dumps(saved, indent=1), encoding="utf-8")
        except OSError as error:
            raise BenchError(f"cannot write {file_name}: {error.strerror}.") from None

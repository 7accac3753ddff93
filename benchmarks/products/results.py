"""The contents of the JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.results import LAYER_WEIGHTS

BASELINE = "cublas:bf16"


class Timing(NamedTuple):
    model: str
    contender: str
    product: str
    microseconds: dict[int, float]
    """By rows."""


class Failure(NamedTuple):
    contender: str
    reason: str


@dataclass
class Results:
    card: str
    versions: dict[str, str]
    times: dict[str, dict[str, dict[str, dict[str, float]]]] = field(default_factory=dict)
    """Microseconds by model, contender, product and rows."""
    failures: dict[str, list[str]] = field(default_factory=dict)

    def add(self, record: Timing | Failure) -> None:
        if isinstance(record, Failure):
            self.failures.setdefault(record.contender, []).append(record.reason)
        else:
            products = self.times.setdefault(record.model, {}).setdefault(record.contender, {})
            products[record.product] = {str(rows): round(time, 2) for rows, time in record.microseconds.items()}

    def layer(self, model: str) -> dict[str, dict[int, float]]:
        """By contender and rows, the sum of the four products, where all four were right."""
        sums = {}
        for contender, products in self.times[model].items():
            four = [products.get(name, {}) for name in LAYER_WEIGHTS]
            if whole := [rows for rows in four[0] if all(rows in each for each in four)]:
                sums[contender] = {int(rows): sum(each[rows] for each in four) for rows in whole}
        return sums

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self)) + "\n")
        partial.replace(path)

    @staticmethod
    def load(path: Path) -> "Results":
        return Results(**json.loads(path.read_text()))

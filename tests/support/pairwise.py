"""Few combinations that still bring every two values together, since each one compiles a kernel."""

import itertools
import random

import pytest


def pairwise(**factors):
    """Dicts of one value for each factor, the same in every process."""
    names, draw = list(factors), random.Random(0)
    choices = {name: [(name, index) for index in range(len(values))] for name, values in factors.items()}
    pairs = [pair for a, b in itertools.combinations(names, 2) for pair in itertools.product(choices[a], choices[b])]
    # The pairs of the longest factors set the number of combinations, so each combination starts from one.
    pairs.sort(key=lambda pair: -len(factors[pair[0][0]]) * len(factors[pair[1][0]]))
    missing, combinations = set(map(frozenset, pairs)), []
    for pair in pairs:
        if frozenset(pair) not in missing:
            continue
        chosen = list(pair)
        for name in names:
            if name not in dict(pair):
                candidates = draw.sample(choices[name], len(choices[name]))
                chosen.append(max(candidates, key=lambda new: sum({new, old} in missing for old in chosen)))
        missing -= set(map(frozenset, itertools.combinations(chosen, 2)))
        combinations.append({name: factors[name][dict(chosen)[name]] for name in names})
    return combinations


def _label(name, value):
    if isinstance(value, bool):
        return name
    if isinstance(value, tuple):
        return name + "+".join(map(str, value))
    text = getattr(value, "__name__", str(value)).removeprefix("torch.")
    return f"{name}{text}" if isinstance(value, int | float) else text


def as_params(combinations, quick_every):
    """Parameters with readable ids, of which the quick tier takes one in `quick_every`."""
    return [
        pytest.param(
            combination,
            id="-".join(_label(name, value) for name, value in combination.items() if value),
            marks=[pytest.mark.full] if index % quick_every else [],
        )
        for index, combination in enumerate(combinations)
    ]

import re
from pathlib import Path

import torch

import torch_blockops

INDEX = (Path(__file__).parents[1] / "docs" / "api.md").read_text()


def names_in(text):
    """Those in the tables' cells that name things. The other cells explain them, and may mention anything."""
    names, columns = set(), []
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if cells and cells[0] in ("Name", "Format"):
            columns = [0] if cells[0] == "Name" else range(len(cells))
        elif cells:
            names.update(name for column in columns for name in re.findall(r"`([\w.]+)`", cells[column]))
    return names


def test_the_index_lists_every_public_name_and_no_other():
    assert names_in(INDEX) == {*torch_blockops.__all__, *(f"nn.{name}" for name in torch_blockops.nn.__all__)}


def test_the_index_says_which_functions_are_no_ops():
    models = INDEX.split("## Models")[1].split("\n## ")[0]
    not_ops = {name for name in torch_blockops.__all__ if not hasattr(torch.ops.blockops, name)}
    assert not_ops == names_in(models) | {"norm_global_scale"}

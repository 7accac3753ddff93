"""Runs a function eagerly and through the backend's rules, and compares the two."""

from collections import Counter

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.utils._pytree import tree_leaves

from torch_blockops.compiler.backend import rewrite
from torch_blockops.compiler.census import ops_in

_TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Rewriting:
    """The backend without Inductor, whose C++ builds would take most of a test's time."""

    def __init__(self):
        self.counts, self.graphs = Counter(), 0

    def __call__(self, module, inputs):
        rewrite(module)
        module.graph.lint()
        # This may make Dynamo start again, with a symbolic float as a constant.
        compiled = aot_eager(module, inputs)
        self.counts += ops_in(module)
        self.graphs += 1
        return compiled


def cases(*functions, **named):
    named = {function.__name__: function for function in functions} | named
    return pytest.mark.parametrize("function", named.values(), ids=named)


def _results(function, inputs, learns):
    leaves = [x.detach().clone().requires_grad_(learns and x.is_floating_point()) for x in inputs]
    outputs = tree_leaves(function(*leaves))
    generator = torch.Generator().manual_seed(2)
    terms = [(y * torch.randn(y.shape, generator=generator).to(y.device)).sum() for y in outputs if y.requires_grad]
    if terms:
        sum(terms).backward()
    return outputs, [*leaves, *(leaf.grad for leaf in leaves)]


def assert_agrees(compiled, function, inputs, learns=True):
    """In outputs, their strides, gradients, and what becomes of the inputs."""
    actual, expected = _results(compiled, inputs, learns), _results(function, inputs, learns)
    for got, want in zip(actual[0], expected[0], strict=True):
        assert got.requires_grad == want.requires_grad
        assert all(size == 1 or a == b for size, a, b in zip(want.shape, got.stride(), want.stride(), strict=True))
    tolerance = max(_TOLERANCES.get(x.dtype, 0) for x in (*inputs, *expected[0]))
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if want.itemsize == 1 or not want.is_floating_point():
                assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))
            else:
                assert (got.double() - want.double()).norm() <= tolerance * want.double().norm()


def rewritten(function, *inputs, learns=True, dynamic=False):
    """The count of each op that went in, once the results have been checked."""
    torch._dynamo.reset()
    backend = Rewriting()
    assert_agrees(torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic), function, inputs, learns)
    return dict(backend.counts)

"""A PyTorch that has dropped one of the private names in `_compat`."""

import ast
import importlib.util
import pkgutil
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import torch_blockops
from torch_blockops import _compat
from torch_blockops.ops import replay
from torch_blockops.ops.signature import Signature

PACKAGE = Path(torch_blockops.__file__).parent
FOR_REPLAY = re.findall(r'_for_replay\("(.+?)"\)', Path(_compat.__file__).read_text())


def fresh(module):
    spec = importlib.util.spec_from_file_location(module.__name__, module.__file__)
    spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    return copy


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a PyTorch without CUDA has no use for the replay")
def test_this_pytorch_has_every_name():
    assert _compat.MISSING_FOR_REPLAY == [] and _compat.RECORDS_IN_TRANSFORMS
    assert all(getattr(_compat, name) is not None for name in _compat._ON_DEMAND)


@pytest.mark.parametrize("path", FOR_REPLAY)
def test_without_one_name_nothing_is_recorded(path, monkeypatch):
    owner, name = re.fullmatch(r"(.*)[.:](\w+)", path).groups()
    with monkeypatch.context() as patch:
        patch.delattr(pkgutil.resolve_name(owner), name, raising=False)
        patch.setitem(sys.modules, _compat.__name__, fresh(_compat))
        module = fresh(replay)
    module.current_device, x = (lambda: 0), torch.ones(8)
    launch = SimpleNamespace(function=mock.Mock(), device_index=0, tensors=[x], arguments=(), scratch=())
    replayer = module.Replayer(Signature(torch.ops.blockops.rms_norm.default._schema))
    replayer.record((x,), {}, x.clone(), launch)
    assert replayer.replay((x,), {}, True) is module.MISS and not replayer._recordings


def test_without_any_of_them_the_ops_still_work(device):
    # PyTorch uses these names itself, so they are hidden from our look-ups alone.
    script = f"""
        import pkgutil, sys, warnings, pytest, torch
        resolve = pkgutil.resolve_name
        def resolve_for_others(name):
            return resolve("torch:gone" if "_compat" in sys._getframe(1).f_code.co_filename else name)
        pkgutil.resolve_name = resolve_for_others
        import torch_blockops
        from torch_blockops import __main__, _compat
        from torch_blockops.ops import registry
        from torch.autograd import forward_ad
        from samples import SAMPLES
        from verify import assert_same_bits, run, verify

        assert len(_compat.MISSING_FOR_REPLAY) == {len(FOR_REPLAY)}
        with pytest.warns(UserWarning, match="has no torch.*, so torch_blockops.interop.* is off"):
            import torch.distributed.tensor, torch._inductor.graph
        for name in ("rms_norm", "apply_rope_inplace", "swiglu_fp8", "fused_linear", "decode_attention"):
            sample = SAMPLES[name][0]
            assert_same_bits(verify(name, *sample.make("{device}")), run(name, *sample.make("{device}")))
            assert not registry._REPLAYERS[name]._recordings

        x, weight = (torch.randn(8, 8, device="{device}", requires_grad=True) for _ in range(2))
        ours = torch_blockops.fused_linear(torch_blockops.rms_norm(x), [weight])
        stock = torch.nn.functional.rms_norm(x, [8], eps=1e-6) @ weight.T
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (ours, stock)))
        assert torch_blockops.fused_linear(x.detach(), [weight]).requires_grad
        assert not torch_blockops.quantize_fp8(x)[1].requires_grad
        with torch.autocast("{device}", torch.bfloat16):
            assert torch_blockops.fused_linear(x, [weight]).dtype is torch.bfloat16
        with forward_ad.dual_level(), pytest.raises(NotImplementedError):
            torch_blockops.rms_norm(forward_ad.make_dual(x, x))
        __main__.main()
    """
    paths = f"import sys; sys.path.append({str(Path(__file__).parents[1] / 'support')!r})\n"
    result = subprocess.run([sys.executable, "-c", paths + textwrap.dedent(script)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert ("repeated calls take longer on the host" in result.stdout) == (torch.version.cuda is not None)


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        yield from (
            name for name in names if re.match(r"(torch|forward_ad)(?!\.ops)(\.\w+)*\._[a-zA-Z]|.*\._schema$", name)
        )


def test_they_are_named_in_one_module():
    assert [(path.name, name) for path in PACKAGE.glob("*/**/*.py") for name in private_names(path)] == []

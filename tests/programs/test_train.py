import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from examples import train

TINY = ["--steps=20", "--batch=4", "--context=24", "--hidden=64"]
WATCHED = """
import runpy, sys, weakref
import torch.distributed as dist

groups, destroy = [], dist.destroy_process_group
dist.destroy_process_group = lambda: (groups.append(weakref.ref(dist.group.WORLD)), destroy())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
assert [each() for each in groups] == [None], "the process group is still held"
"""


class Twin(torch.nn.Module):
    """LLaMA as it is usually written, on the parameters of one of the example's models."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        def norm(x, module):
            return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + train.EPS) * module.weight

        def heads(x):
            return x.view(*tokens.shape, -1, 32).transpose(1, 2)

        def rotated(x):
            angles = torch.outer(torch.arange(tokens.shape[1]), 1e4 ** -(torch.arange(16) / 16)).repeat(1, 2)
            angles = angles.to(x.device)
            return x * angles.cos() + torch.cat((-x[..., 16:], x[..., :16]), -1) * angles.sin()

        x, next_norm = self.model.embedding(tokens), self.model.norm
        for layer in self.model.layers:
            y = norm(x, next_norm)
            q, k, v = rotated(heads(layer.q(y))), rotated(heads(layer.k(y))), heads(layer.v(y))
            x = x + layer.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
            y = norm(x, layer.after_attention)
            x, next_norm = x + layer.down(F.silu(layer.gate(y)) * layer.up(y)), layer.after_mlp
        return self.model.head(norm(x, next_norm))


def losses_of(arguments, wrap=lambda model: model):
    options = train.parse([*TINY, *arguments])
    torch.manual_seed(0)
    model = wrap(train.Llama(options.hidden, options.layers)).to(options.device)
    return list(train.train(model, train.read_text(None, options.context), options))


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 2e-5), ("bf16", 5e-3)])
def test_loss_follows_the_twins(dtype, tolerance, device):
    arguments = [f"--device={device}", f"--dtype={dtype}"]
    losses = losses_of(arguments)
    assert losses == pytest.approx(losses_of(arguments, Twin), abs=tolerance)
    assert losses[-1] < losses[0] - 1


def test_the_loss_in_fp8_follows_the_plain_one(device):
    plain, in_fp8 = (losses_of([f"--device={device}", *more]) for more in ([], ["--fp8"]))
    assert in_fp8 != plain and in_fp8 == pytest.approx(plain, rel=0.01)


@pytest.mark.parametrize(("device", "processes"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_torchrun_follows_one_process(device, processes, tmp_path):
    arguments, losses = [f"--device={device}", "--dtype=fp32"], tmp_path / "losses"
    run = torchrun(processes, train.__file__, *TINY, *arguments, f"--losses={losses}")
    assert run.stdout.count("The loss went") == 1
    assert list(map(float, losses.read_text().split())) == pytest.approx(losses_of(arguments), abs=2e-5)


def test_the_process_group_is_gone_before_the_interpreter_ends(tmp_path):
    """Otherwise one of its threads may still free a tensor then, which aborts the process now and then."""
    (script := tmp_path / "watched.py").write_text(WATCHED)
    torchrun(1, script, train.__file__, *TINY, "--steps=1", "--device=cpu")


def torchrun(processes, *arguments):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    run = subprocess.run(
        [sys.executable, *launcher, *arguments],
        env={**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run


def test_it_learns_the_named_file(tmp_path, capsys):
    text = tmp_path / "my notes.txt"
    text.write_text("déjà vu\n" * 20, encoding="utf-8")
    train.main([str(text), *TINY, "--layers=1", "--lr=0.02"])
    output = capsys.readouterr()
    assert "déjà vu\ndéjà vu" in output.out
    assert "20/20" in output.err


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["missing.txt"], {}, "missing.txt: No such file"),
        (["."], {}, ".: Is a directory"),
        (["short.txt"], {}, "short.txt has 24 bytes, but --context 24 needs 25"),
        (["--losses=short.txt"], {}, "short.txt: File exists"),
        (["--steps=0"], {}, "--steps is 0, but must be"),
        (["--steps=many"], {}, "--steps: invalid int value: 'many'"),
        (["--lr=nan"], {}, "--lr is nan, but must be"),
        (["--lr=1e30"], {}, "try a lower --lr"),
        (["--lr=1e30", "--steps=1"], {}, "try a lower --lr"),
        (["--hidden=48"], {}, "must be a multiple of 32"),
        ([], {"WORLD_SIZE": "3"}, "--batch is 4, but must be a multiple of the 3 processes"),
        (["--device=cuda"], {"LOCAL_WORLD_SIZE": "99"}, "each process needs a GPU"),
    ],
)
def test_bad_input_gets_one_line(arguments, environment, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("short.txt").write_text("x" * 24)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit) as stop:
        train.main([*TINY, "--device=cpu", *arguments])
    (line,) = stop.value.code.splitlines()
    assert message in line

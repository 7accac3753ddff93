"""DTensor, in two processes on gloo. On a GPU they share one card."""

import functools
import json
import os
import subprocess
import sys

import pytest
import sharded_checks
import torch
import torch.distributed as dist
from op_inputs import make_inputs
from sharded_checks import CHECKS, CUDA_CHECKS
from sharded_tensors import assert_equal, spread
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_blockops


@pytest.fixture(scope="module")
def failures(tmp_path_factory, request):
    """One pair of processes runs all the checks that were selected."""
    users = [item for item in request.session.items if item.path == request.path and "failures" in item.fixturenames]
    selected = [item.callspec.params["name"] for item in users]

    @functools.cache
    def run(device):
        folder = tmp_path_factory.mktemp(device)
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": os.pathsep.join(sys.path)}
        if device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        command = sys.executable, sharded_checks.__file__, device
        ranks = [subprocess.Popen([*command, rank, folder, *selected], env=environment) for rank in "01"]
        try:
            codes = [rank.wait(900) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        return codes, folder

    def of(device, name):
        codes, folder = run(device)
        reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]
        return "".join(report.get(name, f"never ran: the ranks ended with {codes}\n") or "" for report in reports)

    return of


@pytest.mark.xdist_group("two_processes")
@pytest.mark.parametrize("name", CHECKS)
def test_two_processes_equal_one(name, failures):
    if trace := failures("cpu", name):
        pytest.fail(trace, pytrace=False)


@pytest.mark.gpu
@pytest.mark.xdist_group("two_processes_on_a_gpu")
@pytest.mark.parametrize("name", CUDA_CHECKS)
def test_two_processes_on_a_gpu_equal_one(name, failures):
    if trace := failures("cuda", name):
        pytest.fail(trace, pytrace=False)


@pytest.fixture
def square_mesh():
    """The last rank of four. Its collectives move no data."""
    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=4)
    yield DeviceMesh("cpu", [[0, 1], [2, 3]])
    dist.destroy_process_group()


def test_blocks_stay_whole_on_a_mesh_of_two_dimensions(square_mesh):
    for shape, placements in [((5, 256), (Shard(0), Shard(1))), ((5, 512), (Shard(1), Shard(1)))]:
        (x,), _ = make_inputs("quantize_fp8", "cpu", shape)
        outputs = torch_blockops.quantize_fp8(spread(x, square_mesh, *placements))
        assert [t.placements for t in outputs] == [placements] * 2
        assert_equal(outputs, torch_blockops.quantize_fp8(x), exact=True)
    # Either dimension of the mesh could cut two blocks, but not both.
    data, _ = torch_blockops.quantize_fp8(spread(torch.ones(4, 256), square_mesh, Shard(1), Shard(1)))
    assert data.to_local().shape[1] % 128 == 0

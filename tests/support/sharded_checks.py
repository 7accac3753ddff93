"""What each of the two processes of test_sharding.py runs: `sharded_checks.py DEVICE RANK FOLDER CHECK...`.

Each rank also computes the whole result alone, and compares its own shard with that.
"""

import datetime
import json
import sys
import traceback
from pathlib import Path

import pytest
import sharded_ops
import sharded_training
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

CHECKS, CUDA_CHECKS = sharded_ops.CHECKS | sharded_training.CHECKS, sharded_ops.CUDA_CHECKS


def main(device, rank, folder, selected):
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, world_size=2, rank=rank)
    mesh, failures = DeviceMesh.from_group(dist.group.WORLD, device), {}
    for name, function in (CUDA_CHECKS if device == "cuda" else CHECKS).items():
        if name not in selected:
            continue
        torch.manual_seed(0)
        try:
            function(mesh)
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])

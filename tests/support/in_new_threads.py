"""Runs each op as the first CUDA call of a thread: cold, replayed, and under capture.

It is a program of its own because the failure is an abort.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from op_inputs import make_inputs
from samples import SAMPLES
from tensors import map_tensors
from verify import assert_same_bits, run

from torch_blockops.ops import registry


def in_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def check(name, args, kwargs):
    print(name, flush=True)
    first, cold, replayed = (map_tensors(torch.clone, args) for _ in range(3))
    expected = run(name, args, kwargs)
    # Freeing these leaves the allocator blocks for the outputs, so that it makes no CUDA call in the threads.
    run(name, first, kwargs)
    registry._REPLAYERS[name]._recordings.clear()
    for inputs in (cold, replayed):
        assert_same_bits(in_a_new_thread(run, name, inputs, kwargs), expected)


def check_capture(name, args, kwargs):
    expected, graph = run(name, args, kwargs), torch.cuda.CUDAGraph()

    def captured():
        with torch.cuda.graph(graph):
            return run(name, args, kwargs)

    results = in_a_new_thread(captured)
    graph.replay()
    assert_same_bits(results, expected)


if __name__ == "__main__":
    # Only a K that is a multiple of 256 takes TMA.
    product = make_inputs("nvfp4_linear", "cuda", (1, 512), outputs=256)
    check("nvfp4_linear", *product)
    check_capture("nvfp4_linear", *product)
    for op, samples in SAMPLES.items():
        check(op, *samples[0].make("cuda"))

"""Trains a small LLaMA on the bytes of a text, with torch-blockops' modules and ops.

    python examples/train.py [TEXT]
    torchrun --standalone --nproc-per-node 2 examples/train.py [TEXT]

Processes share out each batch, so their number does not change what is learned.
"""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NoReturn

import torch
import torch.distributed as dist

# Imported later, it would hold the process group as a default argument, and Gloo's threads could abort the exit.
import torch.distributed.nn
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import torch_blockops as ops
from torch_blockops.nn import RMSNorm, RotaryEmbedding

BYTES, HEAD_DIM, EPS = 256, 32, 1e-5


class Layer(nn.Module):
    """Takes and returns the stream `h` with its norm `y`. Each branch ends in the next norm, which fuses the add."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        # Apart, since the backward of a fused projection would copy their gradients together.
        self.q, self.k, self.v, self.out = (nn.Linear(hidden, hidden, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(hidden, 3 * hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * hidden, hidden, bias=False)
        self.after_attention, self.after_mlp = RMSNorm(hidden, EPS), RMSNorm(hidden, EPS)
        self.rope = RotaryEmbedding(HEAD_DIM, interleaved=False)

    def forward(self, y: Tensor, h: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = (project(y).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for project in (self.q, self.k, self.v))
        q, k = self.rope(q, k, positions)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        y, h = self.after_attention(self.out(attended), residual=h)
        return self.after_mlp(self.down(ops.swiglu(self.gate(y), self.up(y))), residual=h)


class Llama(nn.Module):
    def __init__(self, hidden: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(BYTES, hidden), RMSNorm(hidden, EPS)
        self.layers = nn.ModuleList(Layer(hidden) for _ in range(layers))
        self.head = nn.Linear(hidden, BYTES, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        h = self.embedding(tokens)
        y = self.norm(h)
        for layer in self.layers:
            y, h = layer(y, h, positions)
        return self.head(y)


def train(model: nn.Module, text: Tensor, options: argparse.Namespace) -> Iterator[float]:
    """Yield each step's loss, over the whole batch."""
    rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if options.fp8:
        ops.fp8_training(model, skip="head")
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), options.lr, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    windows, generator = text.unfold(0, options.context + 1, 1), torch.Generator().manual_seed(options.seed)
    for _ in range(options.steps):
        starts = torch.randint(len(windows), (options.batch,), generator=generator)
        tokens = windows[starts[rank::processes]].to(options.device, torch.int64)
        # Under autocast the weights and the residual stream stay in fp32.
        with torch.autocast(options.device, torch.bfloat16, enabled=options.dtype == "bf16"):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        loss = loss.detach() / processes
        if dist.is_initialized():
            dist.all_reduce(loss)
        yield loss.item()


@torch.inference_mode()
def sample(model: nn.Module, options: argparse.Namespace, length: int = 200) -> str:
    tokens = torch.tensor([list(b"\n")], device=options.device)
    for _ in range(length):
        logits = model(tokens[:, -options.context :])[:, -1]
        if not logits.isfinite().all():
            fail("the last step left the model's output not finite; try a lower --lr")
        tokens = torch.cat((tokens, torch.multinomial((logits / 0.7).softmax(-1), 1)), 1)
    written = bytes(tokens[0].tolist()).decode(errors="ignore")
    return "".join(each for each in written if each.isprintable() or each == "\n").strip()


def fail(message: str) -> NoReturn:
    sys.exit(f"train.py: {message}")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(message)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a file to learn (default: Python's language reference)")
    numbers = {
        "steps": (300, "optimizer steps"),
        "batch": (16, "sequences a step, over all processes"),
        "context": (64, "bytes a sequence"),
        "hidden": (128, f"the model's width, a multiple of {HEAD_DIM}"),
        "layers": (2, "the model's depth"),
        "lr": (3e-3, "the first step's learning rate"),
    }
    for name, (default, meaning) in numbers.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"{meaning} (default: {default})")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    parser.add_argument("--dtype", choices=["fp32", "bf16"], help="of the products (default: bf16 on cuda, else fp32)")
    parser.add_argument("--fp8", action="store_true", help="run the layers' products in FP8, which is slow off Hopper")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batches (default: 0)")
    parser.add_argument("--losses", type=Path, metavar="FILE", help="a new file for each step's loss")
    options = parser.parse_args(arguments)
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    options.dtype = options.dtype or ("bf16" if options.device == "cuda" else "fp32")

    for name in numbers:
        if not 0 < getattr(options, name) < math.inf:
            fail(f"--{name} is {getattr(options, name)}, but must be finite and above 0")
    if options.hidden % HEAD_DIM:
        fail(f"--hidden is {options.hidden}, but must be a multiple of {HEAD_DIM}")
    processes, local_processes = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    if options.batch % processes:
        fail(f"--batch is {options.batch}, but must be a multiple of the {processes} processes")
    if options.device == "cuda" and torch.cuda.device_count() < local_processes:
        fail(f"each process needs a GPU, but there are {torch.cuda.device_count()} for {local_processes}")
    return options


def read_text(path: Path | None, context: int) -> Tensor:
    text = "".join(dict.fromkeys(topics.values())).encode() if path is None else path.read_bytes()
    if len(text) <= context:
        fail(f"{path or 'the text'} has {len(text)} bytes, but --context {context} needs {context + 1}")
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def main(arguments: list[str]) -> None:
    options, leads = parse(arguments), os.environ.get("RANK", "0") == "0"
    try:
        text = read_text(options.text, options.context)
        if leads and options.losses:
            options.losses.touch(exist_ok=False)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}")
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")

    torch.manual_seed(options.seed)
    model = Llama(options.hidden, options.layers).to(options.device)
    losses = []
    with tqdm(train(model, text, options), total=options.steps, unit="step", disable=not leads) as progress:
        for loss in progress:
            losses.append(loss)
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if leads and options.losses:
                with options.losses.open("a") as file:
                    print(loss, file=file)
            if not math.isfinite(loss):
                fail(f"the loss is {loss} at step {len(losses)}; try a lower --lr")
    if dist.is_initialized():
        dist.destroy_process_group()
    if leads:
        print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f} nats a byte. The model writes:\n")
        print(sample(model, options))


if __name__ == "__main__":
    main(sys.argv[1:])

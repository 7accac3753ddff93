"""Has a model write the text that it is calibrated on."""

import math
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

# The KV cache never holds more than this many sequences of this length.
_SEQUENCES, LENGTH = 64, 256
_SEED = 0


@torch.no_grad()
def written_batches(model: Any, start: list[int], vocabulary: int, tokens: int, length: int) -> list[Tensor]:
    """Sample from the model's own distribution, whatever its generation settings, and on past the end of a text.

    Each sequence opens with `start` and one random token of the `vocabulary`, so that the subjects vary.
    """
    generator = torch.Generator().manual_seed(_SEED)
    length = min(length, LENGTH, tokens)
    firsts = torch.randint(vocabulary, (math.ceil(tokens / length), 1), generator=generator)
    prompts = torch.cat([torch.tensor(start, dtype=torch.int64).expand(len(firsts), -1), firsts], 1)
    with tqdm(total=len(prompts) * length, desc="Writing text", unit="token", leave=False, disable=None) as bar:
        written = [_continued(model, each, length, vocabulary, generator, bar) for each in prompts.split(_SEQUENCES)]
    return list(torch.cat(written).split(max(2048 // length, 1)))


def _continued(model: Any, prompts: Tensor, length: int, vocabulary: int, generator: torch.Generator, bar: Any) -> Any:
    from transformers import GenerationConfig

    def draw(ids: Tensor, logits: Tensor) -> Tensor:
        """Leave only the token that is drawn. The draws come from the CPU, so no global random state is used."""
        sums = logits[:, :vocabulary].softmax(-1).cumsum(-1)
        if not sums[:, -1].isfinite().all():
            raise ValueError("the model's logits are not finite, so it cannot write calibration text")
        levels = torch.rand(len(ids), 1, generator=generator).to(sums.device) * sums[:, -1:]
        bar.update(len(ids))
        return torch.zeros_like(logits).scatter_(1, torch.searchsorted(sums, levels).clamp(max=vocabulary - 1), 1)

    model.generation_config = GenerationConfig(do_sample=False, max_length=length)
    bar.update(prompts.numel())
    prompts = prompts.to(model.device)
    return model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), logits_processor=[draw]).cpu()

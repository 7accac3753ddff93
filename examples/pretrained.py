"""ResNet-50 with our pool and MiniLM with our norm, each beside the stock model. It downloads about 200 MB.

pip install ".[pretrained]" && python examples/pretrained.py
"""

import sys

import torch
import torch.nn.functional as F
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification, AutoTokenizer

import torch_blockops as ops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RESNET, MINILM = "microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the sofa.", "A kitten is napping on the couch.", "The compiler rejected the program."]
TOLERANCE = 1e-6


class GlobalAvgPool(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.global_avg_pool(x)


def same_top_five() -> bool:
    model = AutoModelForImageClassification.from_pretrained(RESNET).to(DEVICE)
    photo = Image.open(str(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    inputs = AutoImageProcessor.from_pretrained(RESNET)(photo, return_tensors="pt").to(DEVICE)
    stock = model(**inputs).logits[0].softmax(0).topk(5)
    model.resnet.pooler = GlobalAvgPool()
    ours = model(**inputs).logits[0].softmax(0).topk(5)

    print(f"\n{RESNET} on a photo of Grace Hopper")
    for name, (shares, classes) in (("stock", stock), ("global_avg_pool", ours)):
        labels = (model.config.id2label[index].split(",")[0] for index in classes.tolist())
        print(f"{name:16}" + ", ".join(f"{label} {share:.2%}" for label, share in zip(labels, shares, strict=True)))
    return torch.equal(ours.indices, stock.indices)


def same_embeddings() -> bool:
    model = AutoModel.from_pretrained(MINILM).to(DEVICE)
    inputs = AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt").to(DEVICE)
    mask = inputs.attention_mask[..., None]
    means = (model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
    stock, ours = F.normalize(means), ops.lp_normalize(means)

    difference = float((ours - stock).abs().max())
    print(f"\n{MINILM}: lp_normalize is within {difference:.1e} of the stock embeddings")
    for sentence, similarity in zip(SENTENCES, ours @ ours[0], strict=True):
        print(f"{similarity:6.3f}  {sentence}")
    return difference <= TOLERANCE


@torch.inference_mode()
def main() -> int:
    print(f"On {torch.cuda.get_device_name()}." if DEVICE == "cuda" else "No GPU: the ops run their PyTorch reference.")
    passed = all([same_top_five(), same_embeddings()])
    print("\nBoth models agree with stock." if passed else "\nA model DIFFERS from stock.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

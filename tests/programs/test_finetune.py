import pytest
import torch
from stored_models import save_tiny

import torch_blockops as ops

peft = pytest.importorskip("peft")
finetune = pytest.importorskip("examples.finetune")


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / "text").write_text("w5 w9 w7 w20 " * 320, encoding="utf-8-sig")
    return [str(tmp_path / "adapter"), f"--model={save_tiny(tmp_path / 'model')}", f"--text={tmp_path / 'text'}"]


def test_the_saved_adapter_has_the_loss_that_was_printed(arguments, tmp_path):
    before, after = finetune.main([*arguments, "--steps=5"])
    base = ops.load(tmp_path / "model", quantize="nvfp4")
    ids = torch.tensor([[20, 5, 9, 7] * 32])
    loss = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(ids, labels=ids).loss.item()
    assert after < before - 0.5 and loss == pytest.approx(after, rel=0.02 if finetune.DEVICE == "cuda" else 1e-5)


@pytest.mark.parametrize(("content", "message"), [(b"w5 w6", "has 3 tokens"), (b"\xff\xfe", "is not UTF-8")])
def test_a_bad_text_is_named(content, message, arguments, tmp_path):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune.main(arguments)
    assert not (tmp_path / "adapter").exists()

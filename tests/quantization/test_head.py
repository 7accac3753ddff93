import copy

import pytest
import torch
from stored_models import decoded_parameters, run_blockops, same_bytes, save_tiny, stock, tensors_in, with_parameters
from tiny_models import relative_error, tiny, token_ids

import torch_blockops as ops
from torch_blockops.generation import entry, refusal
from torch_blockops.quantization.formats import FORMATS

IDS = token_ids("cpu")


@pytest.mark.parametrize("head", FORMATS)
@pytest.mark.parametrize("tied", [False, True])
def test_we_and_transformers_read_it_and_the_embedding_stays(head, tied, capsys, tmp_path):
    source = save_tiny(tmp_path / "stock", dtype=torch.bfloat16, tie_word_embeddings=tied)
    original = stock(source)
    model = ops.quantize(copy.deepcopy(original), "nvfp4", head=head)
    model.tie_weights()
    assert type(model.lm_head) is FORMATS[head].layer
    assert torch.equal(model.model.embed_tokens.weight, original.model.embed_tokens.weight)

    model.save_pretrained(tmp_path / "saved")
    run_blockops(
        capsys, "quantize", source, tmp_path / "command", "--format", "nvfp4", "--head", head, "--device", "cpu"
    )
    saved, converted = tensors_in(tmp_path / "saved"), tensors_in(tmp_path / "command")
    assert saved.keys() == converted.keys() and all(same_bytes(saved[key], converted[key]) for key in saved)

    pytest.importorskip("compressed_tensors")
    original.lm_head.weight = copy.deepcopy(original.lm_head.weight)
    expected = with_parameters(original, decoded_parameters(model, original))(IDS).logits
    for folder in (tmp_path / "saved", tmp_path / "command"):
        assert torch.equal(ops.load(folder)(IDS).logits, model(IDS).logits)
        assert relative_error(stock(folder)(IDS).logits, expected) < 0.02


def test_a_model_that_shares_the_configuration_stays_tied():
    model = tiny("llama", tie_word_embeddings=True)
    config = model.config
    ops.quantize(model, "nvfp4", head="fp8")
    assert config.tie_word_embeddings and not model.config.tie_word_embeddings


@pytest.mark.parametrize("head", FORMATS)
def test_the_fast_loop_takes_it(head, monkeypatch):
    monkeypatch.setattr(entry, "EVERYWHERE", True)
    monkeypatch.setattr(refusal, "report", pytest.fail)
    model = ops.quantize(tiny("llama"), "nvfp4", head=head)
    expected = model.generate(IDS, max_new_tokens=4)
    assert torch.equal(ops.patch(model).generate(IDS, max_new_tokens=4), expected)


def test_refusals_leave_the_model_as_it_was():
    model = tiny("llama")
    with pytest.raises(ValueError, match="head is 'int8'"):
        ops.quantize(model, "nvfp4", head="int8")
    with pytest.raises(ValueError, match="skip names it"):
        ops.quantize(model, "nvfp4", head="fp8", skip="lm_head")
    with pytest.raises(ValueError, match="has no head"):
        ops.quantize(model.model, "nvfp4", head="fp8")
    assert model.state_dict().keys() == tiny("llama").state_dict().keys()

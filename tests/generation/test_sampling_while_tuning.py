import pytest
import torch
from looping import assert_same_tokens, last_program, loop_everywhere, on_our_loop, pair, peaked, prompt  # noqa: F401

import torch_blockops as ops

peft = pytest.importorskip("peft")


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8"])
def test_the_loop_follows_an_adapter_that_learns(format, device):
    def adapted():
        torch.manual_seed(0)
        settings = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(ops.quantize(peaked("llama", device), format), settings)

    ours, stock, inputs = ops.patch(adapted()), adapted(), prompt(device)
    optimizer = torch.optim.Adam([each for each in ours.parameters() if each.requires_grad], 0.03)
    texts, graphs = set(), set()
    for _ in range(3):
        tokens = assert_same_tokens(ours.eval(), stock.eval(), **inputs, max_new_tokens=4)
        texts.add(str(tokens.tolist()))
        graphs.add(last_program(ours.get_base_model()))
        ours.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        peft.set_peft_model_state_dict(stock, peft.get_peft_model_state_dict(ours))
    # The updates are in place, so one captured graph serves all the steps.
    assert (len(texts), len(graphs)) == (3, 1)


def test_a_model_that_trains_in_fp8_samples_on_our_loop():
    model, stock = map(ops.fp8_training, pair())
    for _ in range(2):
        with on_our_loop():
            tokens = model.generate(**prompt(), max_new_tokens=8, do_sample=False)
        assert torch.equal(tokens, stock.generate(**prompt(), max_new_tokens=8, do_sample=False))
        for each in (model, stock):
            each.model.layers[0].mlp.up_proj.weight.data.neg_()

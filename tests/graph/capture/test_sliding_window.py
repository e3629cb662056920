"""A decoder with a sliding-window cache generates sequences of any length."""

import pytest
import torch

from quantizer import quantize

transformers = pytest.importorskip("transformers")


def build_model(sliding_window):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(sliding_window=sliding_window, **sizes, **heads)
    return transformers.MistralForCausalLM(config).eval()


def generate_tokens(model, batch_size, length, token_count):
    prompts = torch.randint(3, 64, (batch_size, length))
    settings = {"min_new_tokens": token_count, "max_new_tokens": token_count, "pad_token_id": 0, "eos_token_id": 0}
    return model.generate(prompts, return_dict_in_generate=True, output_logits=True, **settings)


def test_decoder_calibrated_within_its_window_generates_beyond_it():
    model = build_model(sliding_window=16)
    quantized = quantize(model, lambda m: generate_tokens(m, batch_size=16, length=6, token_count=4), progress=False)
    result = generate_tokens(quantized, batch_size=2, length=12, token_count=9)
    expected = model(result.sequences[:, :-1]).logits[:, -9:]
    assert (torch.stack(result.logits, 1) - expected).norm() < 0.1 * expected.norm()

"""Tiny generating models with random weights, and the comparison of their generation with the float model."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY_SIZE, WINDOW = 64, 6
_GROUPED_HEADS = {"num_key_value_heads": 2, "head_dim": 8}
_SETTINGS = {
    "gpt2": {},
    "llama": _GROUPED_HEADS,
    "qwen3": _GROUPED_HEADS,
    "gemma3_text": _GROUPED_HEADS
    | {"sliding_window": WINDOW, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
}


def make_causal_model(architecture, **settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
    tokens = {"vocab_size": VOCABULARY_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    # With the default initializer, attention is uniform and a wrong cache or position would go unnoticed.
    settings = sizes | tokens | {"initializer_range": 0.15, "init_std": 0.15} | _SETTINGS[architecture] | settings
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings)).eval()


def draw_tokens(batch_size, length):
    return torch.randint(3, VOCABULARY_SIZE, (batch_size, length))


def generate_tokens(model, token_count, **arguments):
    lengths = {"min_new_tokens": token_count, "max_new_tokens": token_count}
    return model.generate(**arguments, **lengths, return_dict_in_generate=True, output_logits=True)

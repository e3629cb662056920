"""Tiny models of each task that optimum has a class for, with a batch of their inputs."""

import torch
import transformers

from tests.language_models import draw_tokens, make_causal_model
from tests.nets import make_encoder_decoder

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"the a cat dog sat ran on under mat tree".split()]  # noqa: SIM905
_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def make_text_batch():
    mask = torch.ones(16, 7, dtype=torch.int64)
    mask[0, :2] = 0
    return {"input_ids": draw_tokens(16, 7), "attention_mask": mask}


def make_bert(model_class=transformers.BertModel):
    torch.manual_seed(0)
    return model_class(transformers.BertConfig(vocab_size=64, initializer_range=0.1, **_SIZES)).eval()


def save_bert_with_tokenizer(directory):
    make_bert().save_pretrained(directory)
    (directory / "vocab.txt").write_text("\n".join(WORDS))
    transformers.BertTokenizerFast.from_pretrained(directory).save_pretrained(directory)


def make_task(name):
    """Return a model and a batch, for a `name` that is the suffix of one of optimum's classes or an architecture."""
    torch.manual_seed(0)
    if name in ("gpt2", "gemma3_text"):
        return make_causal_model(name), make_text_batch()
    if name == "qwen3":  # with a head size that optimum does not expect
        return make_causal_model(name, head_dim=16), make_text_batch()
    if name in ("t5", "whisper"):
        model, batch = make_encoder_decoder(name)
        if name == "t5":
            model.config.d_kv = 16  # which optimum does not expect
        return type(model)(model.config).eval(), batch
    if name == "FeatureExtraction":
        return make_bert(), make_text_batch()
    if name == "SequenceClassification":
        return make_bert(transformers.BertForSequenceClassification), make_text_batch()
    if name == "ImageClassification":
        config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=5, **_SIZES)
        return transformers.ViTForImageClassification(config).eval(), {"pixel_values": torch.randn(16, 3, 16, 16)}
    convolutions = {"conv_dim": [8, 8], "conv_kernel": [4, 3], "conv_stride": [2, 2], "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(num_conv_pos_embedding_groups=2, **convolutions, **_SIZES)
    return transformers.Wav2Vec2ForCTC(config).eval(), {"input_values": torch.randn(16, 80)}

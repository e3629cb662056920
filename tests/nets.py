"""The small models that the tests share."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from tests.samples import make_blurred_images


class Net(nn.Module):
    """`Net(lambda m, x: m.conv(x).relu(), conv=...)`. BatchNorms get random statistics, to expose a wrong fold."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        for module in self.modules():
            if getattr(module, "running_var", None) is not None:
                for tensor in (module.running_var, module.running_mean, *module.parameters()):
                    nn.init.uniform_(tensor, 0.5, 1.5)
        self.eval()

    def forward(self, x, *rest):
        return self.function(self, x, *rest)


def make_chain(*modules):
    return Net(lambda m, x: m.layers(x), layers=nn.Sequential(*modules)).layers


def make_conv(inputs=3, outputs=4, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def make_small_cnn():
    return make_chain(
        make_conv(), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 5)
    )


def make_partitioned(function, **members):
    """Return a model whose own code cannot be captured."""
    return Net(lambda m, x, *rest: function(m, x, *rest) if x.abs().max() >= 0 else None, **members)


def make_mlp(inputs=16, outputs=10):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)).eval()


def make_image_to_image(outputs=3):
    """Return a model whose outputs have a standard deviation of 3."""
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, outputs, 3, padding=1)).eval()
    model[2].weight.data *= 3 / model(make_blurred_images(32)).std().item()
    return model


def make_channel_vector(*values):
    return torch.tensor(values).view(-1, 1, 1)


def make_mel_model(compress=lambda mel: (mel + 1e-6).log()):
    """Return a Fourier transform and a filterbank, both as layers, then `compress` and a small network."""

    def forward(m, wave):
        real, imaginary = F.conv1d(wave[:, None], m.basis, stride=32).chunk(2, 1)
        return m.body(compress((real**2 + imaginary**2).mT @ m.bank).mT)

    angle = 2 * math.pi * torch.arange(33.0)[:, None] * torch.arange(64) / 64
    basis = (torch.cat([angle.cos(), angle.sin()]) * torch.hann_window(64))[:, None]
    body = nn.Sequential(nn.Conv1d(16, 16, 3), nn.ReLU(), nn.Conv1d(16, 6, 1))
    return Net(forward, basis=basis, bank=make_filterbank(), body=body)


def make_filterbank():
    return (1 - (torch.arange(33.0)[:, None] - 2 * torch.arange(1, 17)).abs() / 2).clamp_min(0)


def make_seeded(kind=None, seed=0):
    torch.manual_seed(seed)
    return (kind or Residual)().eval()


class Residual(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.mix = nn.Conv2d(width, width, 3, padding=1)
        self.head = nn.Linear(width, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.mix(self.depthwise(x).relu())).mean((2, 3)))


class Branching(nn.Module):
    """A model with data-dependent control flow, which is therefore partitioned."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
        self.second = nn.Conv2d(8, 4, 3)
        self.gain = nn.Parameter(torch.rand(4, 1, 1))

    def forward(self, x):
        x = self.first(x)
        return self.second(x if x.max() > 0 else -x) * self.gain


class InvertedResidual(nn.Module):
    def __init__(self, activation=nn.ReLU, width=16):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), activation())
        self.expand = nn.Sequential(nn.Conv2d(width, 2 * width, 3, padding=1), activation())
        self.depthwise = nn.Sequential(nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=2 * width), activation())
        self.project = nn.Conv2d(2 * width, width, 1)
        self.head = nn.Conv2d(width, 8, 3, stride=2)

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.project(self.depthwise(self.expand(x))))


def make_unbalanced(activation=nn.ReLU):
    """Return a model with channel magnitudes that differ a thousandfold, which the next layer compensates."""
    model = InvertedResidual(activation).eval()
    factors = torch.logspace(-1.5, 1.5, 32)
    with torch.no_grad():
        model.expand[0].weight *= factors.view(-1, 1, 1, 1)
        model.expand[0].bias *= factors
        model.depthwise[0].weight /= factors.view(-1, 1, 1, 1)
        model.project.weight *= 20  # or the skip connection would dominate the sum
    return model


class Mobile(nn.Module):
    """A max pool, a depthwise layer, squeeze-and-excite, a residual add, a concat and a classifier."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.depthwise = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU6())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
        self.project = nn.Conv2d(16, 16, 1)
        self.left = nn.Sequential(nn.Conv2d(16, 8, 1), nn.Hardswish())
        self.right = nn.Sequential(nn.Conv2d(16, 8, 3, padding=1), nn.LeakyReLU(0.1))
        self.last = nn.Sequential(nn.Conv2d(16, 16, 3, stride=2), nn.ReLU())
        self.classifier = nn.Linear(16, 10)

    def forward(self, x):
        x = self.stem(x)
        y = self.depthwise(x)
        x = x + self.project(y * self.gate(y))
        return self.classifier(self.last(torch.cat([self.left(x), self.right(x)], 1)).mean((2, 3)))


class Encoder(nn.Module):
    """A transformer block that takes token ids and a padding mask."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
        self.qkv, self.mix, self.head = nn.Linear(32, 96), nn.Linear(32, 32), nn.Linear(32, 5)

    def forward(self, ids, mask):
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None, :])
        return self.head((x + nn.functional.gelu(self.mix(y.transpose(1, 2).flatten(2))))[:, 0])


class BranchingClassifier(nn.Module):
    """A classifier with data-dependent control flow, which is therefore partitioned."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()), nn.Linear(8, 4)

    def forward(self, x):
        y = self.body(x).mean((2, 3))
        return self.head(y if y.sum() > 0 else -y)


def fit_batch_norms(model, x):
    """Fit the BatchNorms to `x`, so that the activations of a deep random network neither vanish nor explode."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, 0, 0.3)
    with torch.no_grad():
        model.train()(x)
    return model.eval()


def make_encoder_decoder(kind):
    """Return a random encoder-decoder model, and a batch for its `generate`."""
    import transformers

    tokens = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 2, "vocab_size": 40, "d_model": 16}
    if kind == "t5":
        config = transformers.T5Config(d_kv=8, d_ff=32, num_layers=1, num_heads=2, **tokens)
        ids = torch.randint(3, 40, (4, 7))
        return transformers.T5ForConditionalGeneration(config), {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
        }
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(
        num_mel_bins=8,
        max_source_positions=10,
        bos_token_id=2,
        begin_suppress_tokens=None,
        init_std=0.2,
        **sizes,
        **tokens,
    )
    return transformers.WhisperForConditionalGeneration(config), {"input_features": torch.randn(4, 8, 20)}

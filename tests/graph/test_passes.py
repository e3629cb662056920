"""Equivalent formulations normalize to the same graph, with the same results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from quantizer.graph import find_chains
from quantizer.graph.nodes import get_argument, get_name
from tests.helpers import build_checked, list_ops
from tests.nets import Net, make_chain, make_conv
from tests.samples import make_images


def make_parameter(*shape):
    return nn.Parameter(torch.randn(shape))


class SmallNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.drop = nn.Conv2d(1, 10, 5), nn.Conv2d(10, 20, 5), nn.Dropout2d()
        self.norm, self.fc1, self.fc2 = nn.BatchNorm2d(20), nn.Linear(320, 50), nn.Linear(50, 10)

    def forward(self, x):
        x = F.max_pool2d(self.conv1(x), 2)
        x = F.relu(x) + F.relu(-x)
        x = self.norm(F.relu(F.max_pool2d(self.drop(self.conv2(x)), 2)))
        x = F.relu(self.fc1(x.view(-1, 320)))
        return F.softmax(self.fc2(F.dropout(x, training=self.training)), dim=1)


def test_operations_of_small_net():
    network = build_checked(SmallNet().eval(), torch.randn(1, 1, 28, 28), torch.randn(3, 1, 28, 28))
    assert " ".join(list_ops(network)) == (
        "Conv MaxPool Relu Neg Relu Add Conv MaxPool Relu BatchNorm Reshape Linear Relu Linear Softmax"
    )
    header, first, *_ = str(network).splitlines()
    assert (header.split(), first.split()) == (
        ["name", "op", "scope", "shape"],
        ["conv1", "Conv", "conv1", "1x10x24x24"],
    )


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        pytest.param(lambda m, x: torch.addmm(m.b, x, m.w.t()), (3, 6), id="addmm"),
        pytest.param(lambda m, x: x.mm(m.w.T) + m.b, (3, 6), id="mm"),
        pytest.param(lambda m, x: m.b + x @ m.w.transpose(0, 1), (2, 3, 4, 6), id="rank 4"),
        pytest.param(lambda m, x: torch.einsum("...i,oi->...o", x, m.w) + m.b, (2, 3, 6), id="einsum"),
        pytest.param(lambda m, x: torch.einsum("oi,bti->bto", m.w, x), (2, 3, 6), id="einsum, weight first"),
        pytest.param(lambda m, x: F.linear(x, F.normalize(m.w) * 2, m.b.tanh()), (3, 6), id="computed weight"),
    ],
)
def test_linear_variants_normalize_to_linear(function, shape):
    network = build_checked(Net(function, w=make_parameter(5, 6), b=make_parameter(5)), torch.randn(shape))
    assert list_ops(network) == ["Linear"] and network.layer_nodes


def test_only_per_channel_constants_become_biases():
    mask = nn.Parameter(torch.tensor([0, -torch.inf, 0]))
    model = Net(
        lambda m, x: (m.fc(x) + m.rows, m.fc(x) + m.mask), fc=nn.Linear(6, 3), rows=make_parameter(3, 1), mask=mask
    )
    assert list_ops(build_checked(model, torch.randn(2, 3, 6))) == ["Linear", "Add", "Linear", "Add"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build_layer",
    [
        pytest.param(lambda: nn.Conv2d(3, 4, 3, padding="same", dilation=2), id="same"),
        pytest.param(lambda: nn.Conv2d(3, 4, 3, padding="valid"), id="valid"),
        pytest.param(
            lambda: Net(lambda m, x: F.conv2d(x, m.w) + m.b, w=make_parameter(4, 3, 3, 3), b=make_parameter(4, 1, 1))
        ),
        pytest.param(
            lambda: Net(
                lambda m, x: torch.convolution(x, m.w, None, [1], [0], [1], False, [0], 1), w=make_parameter(4, 3, 3, 3)
            )
        ),
        pytest.param(lambda: nn.utils.weight_norm(make_conv()), id="weight_norm"),
        pytest.param(lambda: nn.utils.parametrizations.weight_norm(make_conv()), id="parametrized"),
        pytest.param(lambda: nn.utils.spectral_norm(make_conv()).eval(), id="spectral_norm"),
    ],
)
def test_convolution_variants_normalize_to_conv(build_layer):
    network = build_checked(build_layer(), make_images())
    assert list_ops(network) == ["Conv"] and network.layer_nodes


@pytest.mark.filterwarnings("ignore")
def test_convolutions_that_need_padding_or_a_batch():
    model = make_chain(nn.Conv2d(3, 4, (2, 4), padding="same"), nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"))
    assert list_ops(build_checked(model, make_images(), make_images(2, 9))) == ["Pad", "Conv", "Pad", "Conv"]
    assert list_ops(build_checked(make_conv(), make_images()[0])) == ["Reshape", "Conv", "Reshape"]


def test_identity_operations_are_removed():
    def forward(m, x):
        y, (z,) = m.conv(x.clone().type_as(x)), [x]
        return y.view(y.shape[0], 4, y.shape[2], y.shape[3])[:, :].contiguous().detach().to(z)

    assert list_ops(build_checked(Net(forward, conv=make_conv()), make_images(), make_images(1, 5))) == ["Conv"]


def shuffle_channels(m, x):
    a, b = m.conv(x).chunk(2, 1)
    x = torch.cat([a, *b.split(1, 1)], 1)
    return x.view(x.size(0), 2, 2, *x.shape[2:]).transpose(1, 2).contiguous().view(x.shape)


def decode_in_place(m, x):
    y = m.conv(x)
    y[:, 0] = y[:, 0].sigmoid()
    y[:, 1:3] *= 2
    y[..., 0].add_(1)
    return y


def scatter_into_buffer(m, x):
    y = m.conv(x).flatten(2)
    buffer = torch.empty(x.shape[0], 4, 20).zero_()
    buffer[:, :, torch.tensor([3, 1, 7])] = y[:, :, :3]
    return buffer


def write_to_viewed_tensor(m, x):
    y = m.conv(x)
    before, view = y + 1, y.flatten(1)
    y.relu_()
    return before, view


def write_to_input(m, x):
    x -= 1
    return m.conv(x)


def scale_without_gradients(m, x):
    with torch.no_grad():
        scale = x.abs().mean((1, 2, 3), keepdim=True)
    return m.conv(x / scale)


@pytest.mark.parametrize(
    "function",
    [
        shuffle_channels,
        decode_in_place,
        scatter_into_buffer,
        write_to_viewed_tensor,
        write_to_input,
        scale_without_gradients,
        pytest.param(lambda m, x: m.conv(x)[:, 1:, ::2][:, 0][:, 1:3, -1], id="slices"),
        pytest.param(lambda m, x: 1 - (m.conv(x) * 2 + 3) / 4 - 0.5, id="scalars"),
        pytest.param(lambda m, x: m.conv(x) * torch.arange(x.shape[3]) / x.shape[2] + torch.ones(4, 1, 1), id="sizes"),
    ],
)
def test_views_mutations_and_sizes_preserve_results(function):
    network = build_checked(Net(function, conv=make_conv()), make_images(), make_images(3, 11))
    assert not any(node.target._schema.is_mutable for node in network.operations if hasattr(node.target, "_schema"))


def test_embedding_bag_keeps_one_output():
    model = make_chain(nn.EmbeddingBag(10, 6), nn.Linear(6, 3))
    network = build_checked(model, torch.randint(10, (4, 5)), torch.randint(10, (2, 7)))
    assert list_ops(network).count("Item") == 1 and list_ops(network)[-1] == "Linear"


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3, bias=False), nn.BatchNorm1d, (4, 7)),
        (lambda: nn.Conv2d(6, 6, 3, groups=6), nn.BatchNorm2d, (6, 5, 5)),
        (lambda: nn.Conv3d(4, 6, 2), nn.BatchNorm3d, (4, 3, 3, 3)),
        (lambda: nn.ConvTranspose1d(4, 6, 3, 2), nn.BatchNorm1d, (4, 5)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, groups=2), nn.BatchNorm2d, (4, 5, 5)),
        (lambda: nn.ConvTranspose3d(6, 6, 2, groups=6), nn.BatchNorm3d, (6, 2, 2, 2)),
        (lambda: nn.Linear(4, 6), nn.BatchNorm1d, (4,)),
        (lambda: nn.Conv2d(4, 6, 1), lambda channels: nn.BatchNorm2d(channels, affine=False), (4, 5, 5)),
    ],
)
def test_batch_norm_folds(layer, norm, shape):
    assert list_ops(build_checked(make_chain(layer(), norm(6)), torch.randn(3, *shape))) in (["Conv"], ["Linear"])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: m.norm(torch.cat([m.a(x), m.b(x)], 1)), "Conv Conv Concat"),
        (lambda m, x: m.norm(torch.cat([m.a(x), m.b(x).relu()], 1)), "Conv Conv Relu Concat BatchNorm"),
        (lambda m, x: m.norm(torch.cat([m.a(x)] * 2, 1)), "Conv Concat BatchNorm"),
        (lambda m, x: m.norm(torch.cat([m.conv(x), m.conv(-x)], 2)), "Conv Neg Conv Concat BatchNorm"),
        (lambda m, x: m.norm(m.conv(x)) + m.conv(x), "Conv Conv Add"),
        (lambda m, x: (y := m.conv(x), m.norm(y)), "Conv BatchNorm"),
        (lambda m, x: m.norm(m.norm(m.conv(x))), "Conv"),
    ],
)
def test_batch_norm_folds_only_where_that_is_exact(function, expected):
    model = Net(function, a=make_conv(3, 2), b=make_conv(3, 2), conv=make_conv(), norm=nn.BatchNorm2d(4))
    assert " ".join(list_ops(build_checked(model, make_images()))) == expected


def test_batch_norm_along_another_axis_or_without_statistics_stays():
    assert list_ops(build_checked(make_chain(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(3, 4, 4))) == [
        "Linear",
        "BatchNorm",
    ]
    network = build_checked(make_chain(make_conv(), nn.BatchNorm2d(4, track_running_stats=False)), make_images())
    assert list_ops(network) == ["Conv", "BatchNorm"] and not network.batch_independent


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: m.conv(x) * m.scale + m.shift, "Conv"),
        (lambda m, x: m.last(m.scale * m.norm((m.conv(x) - m.shift) / m.scale)), "Conv Conv"),
        (
            lambda m, x: m.last(m.scale / m.conv(x).sigmoid()) + m.last(m.shift - m.conv(x)),
            "Conv Sigmoid Div Conv Conv Sub Conv Add",
        ),
        (lambda m, x: m.last((y := m.conv(x)) * m.scale + y), "Conv Mul Add Conv"),
        (lambda m, x: m.conv(x) * m.scale, "Conv Mul"),
    ],
)
def test_frozen_batch_norm_and_layer_scales_fold(function, expected):
    scale = nn.Parameter(torch.rand(4, 1, 1) + 0.5)
    model = Net(
        function,
        conv=make_conv(),
        last=make_conv(4),
        norm=nn.BatchNorm2d(4),
        scale=scale,
        shift=make_parameter(1, 4, 1, 1),
    )
    assert " ".join(list_ops(build_checked(model, make_images()))) == expected


def test_tied_weights_stay_one_constant():
    model = Net(lambda m, x: m.b(m.a(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    model.b.weight = model.a.weight
    first, second = build_checked(model, torch.randn(3, 4)).layer_nodes
    assert get_argument(first, 1) is get_argument(second, 1)


@pytest.mark.parametrize(
    "attend",
    [
        lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True),
        lambda q: F.scaled_dot_product_attention(q, q, q, torch.ones(q.shape[2], q.shape[2]).tril(-1) > 0),
        lambda q: F.scaled_dot_product_attention(q, q[:, :1], q[:, :1], scale=0.3, enable_gqa=True),
        lambda q: torch.einsum("bhij,bhjd->bihd", torch.einsum("b h i d, b h j d -> b h i j", q, q).softmax(-1), q),
        lambda q: torch.baddbmm(q[:, 0, :, :1], q[:, 0], q[:, 1].mT, beta=0.5, alpha=0.3).softmax(-1).bmm(q[:, 0]),
    ],
)
def test_attention_is_two_matrix_products(attend):
    model = Net(lambda m, x: attend(m.fc(x)), fc=nn.Linear(4, 4))
    assert list_ops(build_checked(model, torch.randn(3, 2, 5, 4), torch.randn(1, 2, 7, 4))).count("MatMul") == 2


def test_attention_with_dynamic_head_size_keeps_its_scale():
    model = Net(lambda m, x: F.scaled_dot_product_attention(*[m.conv(x)] * 3), conv=make_conv())
    build_checked(model, make_images(), make_images(2, 12))


def test_scopes_and_names():
    inner = Net(lambda m, x: F.log_softmax(m.fc(x.mean((2, 3))), 1), fc=nn.Linear(4, 3))
    model = Net(
        lambda m, x: m.head(m.relu(m.b(m.b(m.relu(m.a(x))))).relu()),
        a=make_conv(),
        b=make_conv(4),
        relu=nn.ReLU(inplace=True),
        head=inner,
    )
    assert [(name, scope) for name, _, scope, _ in build_checked(model, make_images()).list_operations()] == [
        ("a", "a"),
        ("relu", "relu"),
        ("b", "b"),
        ("b@1", "b"),
        ("relu@1", "relu"),
        ("relu@2", ""),
        ("head.mean", "head"),
        ("head.fc", "head.fc"),
        ("head.log_softmax", "head"),
    ]


@pytest.mark.parametrize(("name", "submodule"), [("alexnet", "features"), ("vgg19", "features"), ("resnet18", "")])
def test_layers_of_classic_networks_keep_their_paths(name, submodule):
    models = pytest.importorskip("torchvision.models")
    with torch.device("meta"):  # the classifiers are large, and not needed
        model = models.get_model(name).get_submodule(submodule)
    model = Net(None, inner=model.to_empty(device="cpu")).inner
    for weight in model.parameters():
        nn.init.constant_(weight, 1 / weight.numel())
    paths = [path for path, module in model.named_modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    rows = [row for row in build_checked(model, make_images(2, 64)).list_operations() if row[1] in ("Conv", "Linear")]
    assert [name for name, *_ in rows] == [scope for _, _, scope, _ in rows] == paths


def test_find_chains_follows_sole_consumers():
    model = Net(lambda m, x: (y := m.b(m.a(x).relu())).relu() + y, a=make_conv(), b=make_conv(4))
    chains = find_chains(
        build_checked(model, make_images()), torch.ops.aten.convolution, (torch.ops.aten.relu, torch.ops.aten.silu)
    )
    assert [[get_name(node) for node in nodes] for nodes in chains] == [["a", "relu"]]


def test_in_place_layers_need_no_second_trace(monkeypatch):
    monkeypatch.setattr("quantizer.graph.capture.mutation.decompose_program", None)
    model = make_chain(
        make_conv(), nn.Hardswish(inplace=True), nn.Dropout(inplace=True), make_conv(4), nn.ReLU6(inplace=True)
    )
    assert list_ops(build_checked(model, make_images())) == ["Conv", "HardSwish", "Conv", "Relu6"]

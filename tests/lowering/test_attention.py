"""The attention passes keep a decoder's results, and remove the copies of its cache."""

import pytest
import torch

from quantizer.core.quantized_network import wrap_float_network
from quantizer.core.registry import find_target
from quantizer.graph.capture.builder import CapturePolicy
from quantizer.graph.capture.copying import copy_frozen_model
from quantizer.graph.capture.decoder import capture_decoder
from quantizer.graph.examples import find_runnable_inputs, generate_shape_groups
from quantizer.graph.signature import Call
from tests.language_models import draw_tokens, make_causal_model
from tests.nets import make_encoder_decoder

PAST_LENGTH = 50


def capture_network(architecture):
    if architecture == "llama":
        model, arguments = make_causal_model("llama"), {"input_ids": draw_tokens(2, 5)}
    else:
        model, arguments = make_encoder_decoder(architecture)
        arguments["decoder_input_ids"] = torch.randint(3, 40, (4, 5))
    network = capture_decoder(copy_frozen_model(model.eval()), Call((), arguments), CapturePolicy())
    return wrap_float_network(network, find_target("onnxruntime"))


def count_cache_copies(network, inputs):
    """Count the results that are as large as the last cache tensor, have their own memory, and are not outputs."""
    values, size = {}, inputs[-1].numel()
    outputs = network.run(inputs, {x: lambda value, x=x: values.update({x: value}) for x in network.operations})
    pointers = {x.untyped_storage().data_ptr() for x in values.values() if x.ndim > 3 and x.numel() >= size}
    return len(pointers - {x.untyped_storage().data_ptr() for x in (*inputs, *outputs)})


@pytest.mark.parametrize("architecture", ["llama", "whisper"])
@pytest.mark.usefixtures("without_gradients")
def test_a_step_copies_no_cache_tensor_but_its_outputs(architecture):
    network = capture_network(architecture)
    lowered = network.target.get_file_format().apply_passes(network)
    for shapes in generate_shape_groups(network):
        inputs, expected = find_runnable_inputs(network, shapes)
        torch.testing.assert_close(lowered.run(inputs), expected)
    shapes = network.signature.decoder.resize_inputs(network.signature.example_shapes, 1, 1, PAST_LENGTH)
    inputs, _ = find_runnable_inputs(network, [shapes])
    assert (count_cache_copies(network, inputs), count_cache_copies(lowered, inputs)) == (2, 0)

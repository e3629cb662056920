"""Check the DPU's limits on a saved directory. It shares no code with the product."""

import json
import math

from safetensors.numpy import load_file

_PRESERVING_OPS = (
    "Reshape",
    "Transpose",
    "Slice",
    "Split",
    "Item",
    "Identity",
    "Pad",
    "ResizeNearest",
    "Relu",
    "Expand",
)
_FUSED = ("Relu", "Relu6", "LeakyRelu", "Clip")


def _to_position(scale):
    position = -math.log2(scale)
    assert position == int(position), f"{scale} is not a power of two"
    return int(position)


def _list_inputs(value):
    if isinstance(value, list):
        return [name for item in value for name in _list_inputs(item)]
    return [value["node"]] if isinstance(value, dict) and "node" in value else []


def list_shifts(directory):
    """Yield (label, value, minimum, maximum) for every limit that applies."""
    manifest = json.loads((directory / "manifest.json").read_text())
    tensors = load_file(directory / manifest["tensors"]["file"])
    (part,) = manifest["parts"]
    nodes = {node["name"]: node for node in part["graph"]}

    def find_quantized_tensor(name):
        while name not in part["grids"] and nodes[name]["op"] in _PRESERVING_OPS:
            name = _list_inputs(nodes[name]["args"])[0]
        return name

    def get_position(name):
        qparams = part["grids"].get(find_quantized_tensor(name))
        assert qparams is None or (qparams["signed"], qparams["zero_point"]) == (True, 0)
        return qparams and _to_position(qparams["scale"])

    for name, node in nodes.items():
        op, users = node["op"], [user for user in nodes.values() if name in _list_inputs(user.get("args"))]
        end = users[0] if name not in part["grids"] and len(users) == 1 and users[0]["op"] in _FUSED else node
        if "function" not in node or end["name"] not in part["grids"]:
            continue
        input_names, output_pos = _list_inputs(node["args"]), get_position(end["name"])
        inputs = [get_position(input_name) for input_name in input_names]
        if layer := part["layers"].get(name):
            input_pos, weight_pos = inputs[0], _to_position(tensors[layer["weight_scale"]].item())
            yield f"shift_cut {name}", input_pos + weight_pos - output_pos, 0, 16
            if layer["bias"]:
                assert tensors[layer["bias"]].dtype == "int8"
                minimum = 0 if end["op"] == "LeakyRelu" else min(0, input_pos + weight_pos - output_pos - 16)
                yield (
                    f"shift_bias {name}",
                    input_pos + weight_pos - _to_position(tensors[layer["bias_scale"]].item()),
                    minimum,
                    16,
                )
        elif None in inputs:
            continue
        elif op == "HardSigmoid":
            yield f"sigmoid_input {name}", inputs[0], 0, 15
            yield f"sigmoid_output {name}", output_pos, 7, math.inf
            yield f"shift_sigmoid {name}", 14 + inputs[0] - output_pos, 0, 31
        elif op == "HardSwish":
            yield f"swish_input {name}", inputs[0], 0, math.inf
            yield f"shift_swish {name}", inputs[0] + 7 - output_pos, 0, 15
        elif op in ("Add", "Sub", "Mul"):
            yield f"shift_read {name}", max(inputs) - min(inputs), 0, 15
            yield f"shift_write {name}", min(inputs) - output_pos, -15, 15
            if op == "Mul" and any(
                "Sigmoid" in nodes[find_quantized_tensor(input_name)]["op"] for input_name in input_names
            ):
                yield f"shift_swish {name}", sum(inputs) - output_pos, 0, 15
        elif op in ("Concat", "MaxPool", "AvgPool", "AdaptiveAvgPool", "Mean"):
            yield from ((f"alignment {name}", input_pos - output_pos, 0, 0) for input_pos in inputs)


def find_violations(directory):
    return [
        f"{label} is {value}"
        for label, value, minimum, maximum in list_shifts(directory)
        if not minimum <= value <= maximum
    ]

"""The operator forms that Micro's CMSIS-NN kernels reject or miscompute. Micro's wheel has only reference kernels."""

from typing import Any, NamedTuple

from quantizer.formats.tflite import flatbuffer

RANK_4_FOR_INT8 = ("TRANSPOSE", "PAD", "PADV2")
RANK_4_FOR_ALL_TYPES = ("BATCH_MATMUL", "MAXIMUM", "MINIMUM", "ADD", "SUB", "MUL", "STRIDED_SLICE")


class FileOperator(NamedTuple):
    kind: str
    version: int
    inputs: list[Any]
    output: Any

    @property
    def input_type(self):
        return flatbuffer.TYPE_NAMES[self.inputs[0].type]


def read_operators(path):
    model = flatbuffer.read_model(path.read_bytes())
    tensors, operators = model.subgraphs[0].tensors, []
    for operator in model.subgraphs[0].operators:
        code, inputs = model.operatorCodes[operator.opcodeIndex], [tensors[i] for i in operator.inputs if i >= 0]
        kind = flatbuffer.OPERATOR_NAMES[code.builtinCode]
        operators.append(FileOperator(kind, code.version, inputs, tensors[operator.outputs[0]]))
    return operators


def find_cmsis_violations(path):
    """Return the kind and the output name of each operator that CMSIS-NN does not compute correctly."""
    return [(operator.kind, operator.output.name) for operator in read_operators(path) if not is_supported(operator)]


def is_supported(operator):
    if operator.kind in RANK_4_FOR_ALL_TYPES or (operator.kind in RANK_4_FOR_INT8 and operator.input_type == "int8"):
        return len(operator.output.shape) <= 4
    if (operator.kind, operator.input_type) == ("CONV_2D", "int16"):
        return operator.inputs[0].shape[3] == operator.inputs[1].shape[3]
    if (operator.kind, operator.input_type) == ("FULLY_CONNECTED", "int16"):
        return len(operator.inputs[1].quantization.scale) == 1
    return True

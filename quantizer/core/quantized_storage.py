"""Integer weights as the storage of a `CompactMatrix`, so that the simulation dequantizes them at each use."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantizer.core.qtensor import QuantizedTensor
from quantizer.graph.compact_matrix import MatrixStorage, Rows, select_rows


class QuantizedStorage(MatrixStorage):
    """A 2-d `QuantizedTensor` whose scales are for the whole matrix, for each row, or for each block of a row."""

    def __init__(self, weight: QuantizedTensor, device: torch.device) -> None:
        super().__init__(weight.int_data.shape, device)
        self._weight = weight
        for name, value in vars(weight).items():
            if isinstance(value, Tensor):
                self.register_buffer(name, value.to(device))

    def list_host_tensors(self) -> list[Tensor]:
        return [value for value in vars(self._weight).values() if isinstance(value, Tensor)]

    def read_rows(self, rows: Rows) -> Tensor:
        tensors = self.named_buffers(remove_duplicate=False)
        fields: dict[str, Any] = {name: select_rows(x, rows) if len(x) == self.shape[0] else x for name, x in tensors}
        return replace(self._weight, **fields).dequantize()

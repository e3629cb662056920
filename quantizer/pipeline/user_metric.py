"""Call the user's `metric` on private copies of the float model and of quantized ones."""

import contextlib
import math
import numbers
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quantizer.errors import OptionError
from quantizer.graph.capture.copying import Model, copy_frozen_model
from quantizer.model import QuantizedModel
from quantizer.options import Options
from quantizer.resources.isolation import isolate_torch_state
from quantizer.resources.process_group import ProcessGroup


class UserMetric:
    """Every rank calls the metric, from the same random state each time. Its value is the mean over the ranks."""

    def __init__(self, model: Model, options: Options, device: torch.device, ranks: ProcessGroup) -> None:
        """Evaluate the float `model`, so that a metric that does not work fails before any other work."""
        assert options.metric is not None and options.max_drop is not None, "`Options` takes both or neither"
        self._function, self.max_drop, self._seed = options.metric, options.max_drop, options.seed
        self._model, self._device, self._ranks = model, device, ranks
        self.float_value = self._evaluate_module(copy_frozen_model(model, device), "the float model")
        if not math.isfinite(self.float_value):
            raise OptionError(f"metric must return a finite number, but gives {self.float_value} for the float model.")

    def evaluate(self, quantized: QuantizedModel) -> float:
        """Return the value for `quantized`, which may be modified. NaN and Inf become -Inf, which misses any limit."""
        quantized.to(self._device).attach_float_model(self._model)
        value = self._evaluate_module(quantized, "a quantized model")
        return value if math.isfinite(value) else -math.inf

    def _evaluate_module(self, module: nn.Module, description: str) -> float:
        def call_function() -> float:
            with isolate_torch_state(self._seed), _isolate_random_state(self._seed):
                try:
                    value = self._function(module)
                except Exception as error:
                    error.add_note(f"quantize was calling metric on {description}.")
                    raise
            return _convert_to_float(value, description)

        values = self._ranks.all_gather(self._ranks.run_synchronized(call_function))
        return sum(values) / len(values)


def _convert_to_float(value: Any, description: str) -> float:
    is_array = isinstance(value, Tensor | np.ndarray | np.generic)
    number = value.item() if is_array and math.prod(value.shape) == 1 else value
    if not isinstance(number, numbers.Real):
        actual = f"{type(value).__name__} of shape {list(value.shape)}" if is_array else f"{value!r:.80}"
        raise OptionError(f"metric must return one real number, but gives {actual} for {description}.")
    return float(number)


@contextlib.contextmanager
def _isolate_random_state(seed: int) -> Iterator[None]:
    """Seed the global generators of Python and NumPy, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

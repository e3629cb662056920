"""The optional methods through which a target takes part in calibration."""

from collections.abc import Mapping

from torch import Tensor

from quantizer.calibration.annotation import Annotation
from quantizer.calibration.equalization.noise_model import NoiseModel
from quantizer.calibration.prepare import FloatLayer
from quantizer.core.decisions import Decision
from quantizer.core.file_format import DeviceAssignment
from quantizer.core.quantized_network import QuantizedNetwork
from quantizer.core.target import Target
from quantizer.errors import OptionError


class TargetHooks:
    """A second base class for a `Target` that overrides any of these methods."""

    def adjust_scales(self, noise: NoiseModel, scales: Tensor) -> Tensor:
        """Return a correction of the equalization `scales`."""
        return scales

    def adapt_network(
        self, network: QuantizedNetwork, annotation: Annotation, layers: Mapping[str, FloatLayer]
    ) -> list[Decision]:
        """Apply the hardware's limits and arithmetic to a calibrated `network`, before its weights are fitted."""
        return []

    def inspect_device(self, annotation: Annotation, accelerator: str) -> DeviceAssignment:
        """Return the operations that `accelerator` would leave to the CPU."""
        name = annotation.target.name
        raise OptionError(f"The {name} target has no accelerators to choose from, so not {accelerator}.")


def get_hooks(target: Target) -> TargetHooks:
    return target if isinstance(target, TargetHooks) else TargetHooks()

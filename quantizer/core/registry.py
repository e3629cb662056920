"""Find targets by name. A module in `quantizer/targets/` is imported only when it is used."""

import importlib.util
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from quantizer.errors import FormatError, OptionError

if TYPE_CHECKING:
    from quantizer.core.target import Target

_MODULES = pkgutil.iter_modules([str(Path(__file__).parents[1] / "targets")])
_TARGETS: "dict[str, Target | None]" = {module.name: None for module in _MODULES if not module.name.startswith("_")}
TARGET_NAMES = _TARGETS.keys()
# Members of `Target` in earlier releases, with their current names. Nothing would read an override of an old name.
_RENAMED_MEMBERS = {
    "widest_activations": "max_activation_bits",
    "narrowest_activations": "min_activation_bits",
    "narrowest_weights": "min_weight_bits",
    "widens_costliest": "promotes_by_error",
    "narrow_ops": "int8_only_ops",
    "whole_gates": "native_gates",
    "has_integer_form": "has_integer_kernel",
    "limit_weights": "limit_weight_spec",
    "may_rescale": "can_rescale",
    **{x: f"get_{x}" for x in ("activation_spec", "weight_spec", "bias_spec", "reference_kernels", "file_format")},
}
_MOVED_TO_HOOKS = {"adapt": "adapt_network", "adjust_factors": "adjust_scales", "inspect": "inspect_device"}
_HOOKS_CLASS = "quantizer.calibration.target_hooks.TargetHooks"  # in a higher import layer


def find_target(name: str) -> "Target":
    if name not in _TARGETS:  # options are checked earlier, so the name is from a manifest
        raise FormatError(f"The target {name!r:.40} is not known. Upgrade quantizer, or register that target first.")
    return _TARGETS[name] or importlib.import_module(f"quantizer.targets.{name}").TARGET


def register_target(target: "Target") -> None:
    """Make a `target` that is defined elsewhere available to `quantize` and `load`."""
    if target.name in _TARGETS:
        raise OptionError(f"A target named {target.name!r} is already registered. Choose another name.")
    for old_name, new_name in (_RENAMED_MEMBERS | _MOVED_TO_HOOKS).items():
        if hasattr(target, old_name):
            remedy = f"Rename it to {new_name}"
            if old_name in _MOVED_TO_HOOKS:
                remedy += f", and derive from {_HOOKS_CLASS}"
            raise OptionError(f"{target.name!r} defines the obsolete member {old_name}. {remedy}.")
    hooks = [name for name in _MOVED_TO_HOOKS.values() if hasattr(target, name)]
    if hooks and not isinstance(target, pkgutil.resolve_name(_HOOKS_CLASS)):
        raise OptionError(f"{target.name!r} defines {hooks[0]}, which is never called. Derive from {_HOOKS_CLASS}.")
    if target.activations.per_channel or not target.weights.symmetric:
        raise OptionError(f"{target.name!r} needs activations.per_channel=False and weights.symmetric=True.")
    if block_size := target.weights.block_size or target.activations.block_size:
        raise OptionError(f"block_size={block_size} is not supported in a TensorSpec. Declare a block_kernel.")
    _TARGETS[target.name] = target

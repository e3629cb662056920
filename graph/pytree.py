"""Converts nested Python values to a flat list of tensors and a JSON template.

torch's pytree needs each class registered, process-wide, and its saved form imports modules. This needs neither.
"""

import collections
import copy
import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantizer.errors import CaptureError, FormatError

Template = Any
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_known_classes: dict[str, type] = {}


def is_cache(value: Any) -> bool:
    """Return whether `value` is a key-value cache of the transformers library, or one layer of such a cache."""
    return hasattr(type(value), "get_seq_length") and hasattr(type(value), "update")


def flatten(
    value: Any, *, allow_objects: bool = False, arguments: Mapping[str, Any] | None = None
) -> tuple[list[Tensor], Template]:
    """Split `value` into its tensors and a template. Plain objects other than caches need `allow_objects`.

    A cache that is among `arguments` is only referred to, by its name.
    """
    tensors: list[Tensor] = []
    caches = {id(x): name for name, x in (arguments or {}).items() if is_cache(x)}
    return tensors, _build_template(tensors, allow_objects, caches, value)


def _build_template(tensors: list[Tensor], allow_objects: bool, caches: Mapping[int, str], item: Any) -> Template:
    """Describe `item` and append its tensors to `tensors`. A closure would keep them alive until garbage collection."""
    visit = functools.partial(_build_template, tensors, allow_objects, caches)
    if id(item) in caches:
        return {"argument": caches[id(item)]}
    if isinstance(item, Tensor):
        tensors.append(item)
        return {"tensor": len(tensors) - 1}
    if isinstance(item, enum.Enum):
        return {"enum": item.name, "class": _register_class(type(item))}
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return {"namedtuple": {k: visit(getattr(item, k)) for k in item._fields}, "class": _register_class(type(item))}
    if type(item).__module__ == "torch.return_types":  # what topk, max and the like return
        return {"tuple": [visit(child) for child in item], "class": _register_class(type(item))}
    if isinstance(item, tuple | list):
        return {"list" if isinstance(item, list) else "tuple": [visit(child) for child in item]}
    if isinstance(item, Mapping):
        class_entry = {} if type(item) is dict else {"class": _register_class(type(item))}
        return {"dict": [[visit(key), visit(child)] for key, child in item.items()], **class_entry}
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        names = [field.name for field in dataclasses.fields(item)]
        return {"object": {name: visit(getattr(item, name)) for name in names}, "class": _register_class(type(item))}
    is_plain = hasattr(item, "__dict__") and not callable(item) and not hasattr(item, "__del__")
    if is_plain and (allow_objects or is_cache(item)):
        fields = {name: visit(child) for name, child in vars(item).items()}
        return {"object": fields, "class": _register_class(type(item))}
    if isinstance(item, type):
        return {"type": _register_class(item)}
    return encode_constant(item)


def unflatten(template: Template, tensors: Sequence[Any], arguments: Mapping[str, Any] | None = None) -> Any:
    """Rebuild the value that `template` describes from `tensors`: the inverse of `flatten`."""
    build = functools.partial(unflatten, tensors=tensors, arguments=arguments)
    match template:
        case {"argument": name}:
            return (arguments or {})[name]
        case {"tensor": index}:
            return tensors[index]
        case {"list": children}:
            return [build(child) for child in children]
        case {"tuple": children}:
            cls = _find_class(template["class"], tuple) if "class" in template else tuple
            return cls([build(child) for child in children])
        case {"dict": pairs}:
            items = {build(key): build(child) for key, child in pairs}
            return _build_mapping(template["class"], items) if "class" in template else items
        case {"namedtuple": children, "class": name}:
            return _find_class(name, tuple)(*(build(child) for child in children.values()))
        case {"enum": member, "class": name}:
            return _find_class(name, enum.Enum)[member]
        case {"type": name}:
            return _find_class(name, object)
        case {"object": children, "class": name}:
            instance = object.__new__(_find_class(name, object))
            for key, child in children.items():
                object.__setattr__(instance, key, build(child))
            return instance
    return decode_constant(template)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of nested containers with `function` applied to each leaf."""
    if isinstance(value, tuple | list):
        children = [map_leaves(function, child) for child in value]
        if hasattr(value, "_make"):
            return value._make(children)
        return children if isinstance(value, list) else tuple(children)
    if isinstance(value, Mapping):
        items = {key: map_leaves(function, child) for key, child in value.items()}
        return items if type(value) is dict else _build_mapping(_register_class(type(value)), items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        copied = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(copied, field.name, map_leaves(function, getattr(value, field.name)))
        return copied
    if is_cache(value):
        copied = copy.copy(value)
        vars(copied).update(map_leaves(function, vars(value)))
        return copied
    return function(value)


def update_in_place(old: Any, new: Any) -> Any:
    """Copy the content of `new` into the containers of `old`. Return `old`, or `new` if `old` is immutable."""
    if isinstance(old, MutableMapping) and isinstance(new, Mapping):
        items = {key: update_in_place(old.get(key), value) for key, value in new.items()}
        for key in old.keys() - items.keys():
            del old[key]
        for key, value in items.items():  # Hugging Face outputs do not support `update`
            old[key] = value
    elif isinstance(old, tuple | list) and isinstance(new, tuple | list):
        children = list(map(update_in_place, itertools.chain(old, itertools.repeat(None)), new))
        if isinstance(old, tuple):
            return new
        old[:] = children
    elif dataclasses.is_dataclass(old) and type(old) is type(new):
        for field in dataclasses.fields(old):
            object.__setattr__(old, field.name, update_in_place(getattr(old, field.name), getattr(new, field.name)))
    elif is_cache(old) and type(old) is type(new):
        update_in_place(vars(old), vars(new))
    else:
        return new
    return old


def renumber_tensors(template: Template, positions: Sequence[int]) -> Template:
    """Return `template` with each tensor index i replaced by `positions[i]`."""
    match template:
        case {"tensor": int(index)}:
            return {"tensor": positions[index]}
        case dict():
            return {key: renumber_tensors(child, positions) for key, child in template.items()}
        case list():
            return [renumber_tensors(child, positions) for child in template]
    return template


def get_tensor_paths(template: Template, path: str = "") -> dict[int, str]:
    """Return the dotted path of each tensor, by its index."""
    match template:
        case {"tensor": index}:
            return {index: path}
        case {"dict": pairs}:
            items = pairs
        case {"list": children} | {"tuple": children}:
            items = enumerate(children)
        case {"namedtuple": fields} | {"object": fields}:
            items = fields.items()
        case _:
            return {}
    paths = [get_tensor_paths(child, f"{path}.{key}".removeprefix(".")) for key, child in items]
    return {index: name for child_paths in paths for index, name in child_paths.items()}


def get_structure(template: Template) -> Template:
    """Return what two calls must share to run the same graph. A list equals a tuple, and any mapping a dict."""
    match template:
        case {"tensor": index}:
            return {"tensor": index}
        case {"list": children} | {"tuple": children}:
            return [get_structure(child) for child in children]
        case {"dict": pairs}:
            return {"dict": [[key, get_structure(child)] for key, child in pairs]}
        case {"namedtuple": fields} | {"object": fields}:
            return {"object": {name: get_structure(child) for name, child in fields.items()}}
    return template


def encode_constant(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": value.type}
    raise CaptureError(f"a value of type {type(value).__name__} is passed in or out, which a graph cannot hold")


def decode_constant(value: Any) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case {"float": str(text)}:
            return float(text)
        case {"torch": str(name)} if isinstance(vars(torch).get(name), _TORCH_CONSTANTS):
            return vars(torch)[name]
        case {"device": str(name)}:
            return torch.device(name)
    raise FormatError(f"Unknown value {str(value)[:80]}.")


def _build_mapping(name: str, items: dict[Any, Any]) -> Any:
    cls: Any = _find_class(name, object)
    is_dataclass: bool = dataclasses.is_dataclass(cls)
    if not issubclass(cls, dict | collections.UserDict) or issubclass(cls, collections.defaultdict):
        return items
    return cls(**items) if is_dataclass else cls(items)  # Hugging Face outputs are both


def _get_qualified_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _register_class(cls: type) -> str:
    _known_classes[_get_qualified_name(cls)] = cls
    return _get_qualified_name(cls)


def _iterate_subclasses(cls: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(cls)
    for child in children:
        yield child
        yield from _iterate_subclasses(child)


@functools.cache
def _search_class(name: str) -> type:
    """Search the classes that are already defined, so that a saved file never causes an import."""
    candidates = [cls for cls in _iterate_subclasses(object) if cls.__qualname__ == name.partition(":")[2]]
    # A class that was defined in a script has another module once the script is imported.
    matches = [cls for cls in candidates if _get_qualified_name(cls) == name] or candidates
    if not matches:
        raise FormatError(f"The model takes or returns a {name}, which has not been imported. Import it first.")
    return matches[-1]


def _find_class(name: str, base: type) -> Any:
    cls = _known_classes.get(name) or _search_class(name)
    if not issubclass(cls, base) or hasattr(cls, "__del__"):
        raise FormatError(f"{name} is not a container of values.")
    return cls

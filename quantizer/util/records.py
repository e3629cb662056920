"""Convert dataclasses to and from JSON objects whose keys do not depend on the Python field names."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

SAVED_KEYS: dict[type, dict[str, str]] = {}  # class -> field name -> key in a saved file


def declare_saved_keys[T](keys: str, **keys_by_field: str) -> Callable[[type[T]], type[T]]:
    """Return a class decorator that fixes the saved key of each field of a dataclass.

    `keys` lists the keys that equal their field's name, separated by spaces. `keys_by_field` maps the other fields.
    Adding or renaming a field without declaring its key raises a TypeError at import.
    """
    table = {key: key for key in keys.split()} | keys_by_field

    def register(record_type: Any) -> Any:
        names = [field.name for field in fields(record_type)]
        if mismatched := sorted(table.keys() ^ names):
            raise TypeError(f"The fields and the saved keys of {record_type.__name__} differ in {mismatched}.")
        SAVED_KEYS[record_type] = {name: table[name] for name in names}
        return record_type

    return register


def _get_saved_keys(record_type: type) -> dict[str, str] | None:
    return next((SAVED_KEYS[base] for base in record_type.__mro__ if base in SAVED_KEYS), None)


def encode_record(value: Any) -> Any:
    """Return a copy of `value` in which each declared dataclass is a dict with its saved keys."""
    if keys := _get_saved_keys(type(value)):
        return {key: encode_record(getattr(value, name)) for name, key in keys.items()}
    if isinstance(value, dict):
        return {key: encode_record(item) for key, item in value.items()}
    return type(value)(map(encode_record, value)) if type(value) in (list, tuple) else value


def decode_record[T](record_type: type[T], entry: Mapping[str, Any], **decoded: Any) -> T:
    """Build a `record_type` from `entry`. `decoded` replaces values by saved key, for nested records.

    Keys that a later release has added are ignored, as docs/format.md specifies.
    """
    values, keys = {**entry, **decoded}, _get_saved_keys(record_type) or {}
    return record_type(**{name: values[key] for name, key in keys.items() if key in values})

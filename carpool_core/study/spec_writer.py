"""Serializes a study spec as TOML."""

import tomlkit
from pydantic import BaseModel
from tomlkit.items import Table

from carpool_core.study.spec import StudySpec

_RANGES_HINT = """
# To let `carpool study tune` search for better settings, give the ranges that the owners are to approve:
# [ranges]
# local_steps = [10, 50]
# learning_rate = [0.001, 0.01]
"""
# Omitted from a statistics study.
_MODEL_KEYS = frozenset(
    {"seed", "start_from", "training", "horizon", "validation_from", "test_from", "holidays"}
    | {"strategy", "cohort_size", "clusters", "near", "cluster"}
)


def serialize_spec(spec: StudySpec) -> bytes:
    """Return `spec` as UTF-8 TOML, with each field's description as a comment."""
    document = _fill_table(tomlkit.document(), spec, frozenset({"task"}) if spec.has_model else _MODEL_KEYS)
    return (document.as_string() + (_RANGES_HINT if spec.has_model and not spec.ranges else "")).encode()


def _fill_table[T: (tomlkit.TOMLDocument, Table)](table: T, section: BaseModel, omitted_keys: frozenset[str]) -> T:
    for key, value in section:
        if key in omitted_keys:
            continue
        description = type(section).model_fields[key].description
        if isinstance(value, BaseModel):
            table[key] = _fill_table(tomlkit.table(), value, omitted_keys)
        elif value is None or value == {}:
            if description:
                table.add(tomlkit.comment(f"{key}: {description}"))
        else:
            item = tomlkit.item(list(value) if isinstance(value, tuple) else value)
            table[key] = item.comment(description) if description else item
    return table

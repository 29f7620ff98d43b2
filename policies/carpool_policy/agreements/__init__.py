"""Commented policy templates for owners to start from."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from carpool_core.errors import CarpoolError

AGREEMENTS = ("strict", "city-consortium", "research")


def render_agreement(
    name: str, controller: str, trusted_names: dict[str, list[str]], overrides: Mapping[str, object] | None = None
) -> bytes:
    """Return the template `name` as TOML for `controller`. Raise CarpoolError for an unknown name.

    `trusted_names` maps keys of [partners] to the names that fill them where the template's list is empty.
    `overrides` maps keys such as "code.custom" to the values that replace the template's.
    """
    import tomlkit

    if name not in AGREEMENTS:
        raise CarpoolError(f"There is no agreement called {name!r}", f"Choose from {', '.join(AGREEMENTS)}")
    document: Any = tomlkit.parse(files(__name__).joinpath(f"{name}.toml").read_bytes())
    terms, partners = document["terms"], document["partners"]
    terms["controller"] = controller
    for key, names in trusted_names.items():
        if partners[key] == []:
            partners[key] = names
    for path, value in (overrides or {}).items():
        section, key = path.split(".")
        document.setdefault(section, {})[key] = value
    return tomlkit.dumps(document).encode()

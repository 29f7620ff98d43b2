"""Tag the wheel for CPython 3.14 only: uv ignores an upper bound in `requires-python`, but not a tag."""

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Python314TagHook(BuildHookInterface):
    """Hatch build hook that sets the wheel tag."""

    def initialize(self, version: str, build_data: dict[str, object]) -> None:
        build_data["tag"] = "cp314-none-any"

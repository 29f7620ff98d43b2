"""The Jinja environment, which escapes every value, and the shared stylesheet."""

import base64
import hashlib
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from carpool_core.common import text
from carpool_core.common.atomic_io import write_atomic
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.metrics import MODEL_LABELS

_FILTERS: dict[str, Callable[..., str]] = {
    "number": text.format_number,
    "percent": text.format_percent,
    "size": text.format_size,
    "plural": text.format_count,
    "duration": text.format_duration,
    "every": text.format_frequency,
    "when": text.format_timestamp,
}


@cache
def load_stylesheet() -> str:
    """Return the text of style.css, cached."""
    return files("carpool_core.reporting").joinpath("style.css").read_text(encoding="utf-8")


def hash_stylesheet() -> str:
    """Return the stylesheet's base64 SHA-256 digest, for allowing it inline in a Content-Security-Policy."""
    return base64.b64encode(hashlib.sha256(load_stylesheet().encode()).digest()).decode()


def render_template(package: str, template: str, /, **values: object) -> str:
    """Render `template` from the templates directory of `package`, falling back to the shared templates."""
    return _get_environment(package).get_template(template).render(values)


def render_fragment(template: str, /, **values: object) -> Markup:
    """Render a shared template as markup for embedding in a page."""
    return Markup(render_template("carpool_core.reporting", template, **values))


def write_page(path: Path, html: str) -> None:
    """Write `html` atomically; raise CarpoolError if `path` is neither new, empty nor a report."""
    try:
        if path.exists() and not _can_replace(path):
            raise CarpoolError(f"{path} exists and is not a report", "Name a new file with --out")
        write_atomic(path, html.encode(), durable=False)
    except OSError as error:
        remedy = "Name a file in a directory that you may write to"
        raise CarpoolError(f"Cannot write {path}: {error.strerror}", remedy) from None


def _can_replace(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(256)
    return not header or b'<meta name="generator" content="carpool">' in header


def _finalize_value(value: object) -> object:
    """Escape invisible and bidirectional characters, unlike autoescaping. Form values opt out with `|e`."""
    return value if isinstance(value, Markup) else text.escape_control_characters(str(value), allowed="\n\t")


@cache
def _get_environment(package: str) -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("carpool_core.reporting")]),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalize_value,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= _FILTERS
    environment.globals |= {"stylesheet": Markup(load_stylesheet()), "stylesheet_hash": hash_stylesheet()}
    environment.globals["model_labels"] = MODEL_LABELS
    return environment

"""The shipped `model.py` templates. They are read as text and, like any study code, run only in a worker."""

from functools import cache
from importlib.resources import files

from carpool_core.errors import CarpoolError
from carpool_core.forecasting.training.config import PAPER_TRAINING_CONFIG, RNN_TRAINING_CONFIG
from carpool_core.forecasting.training.tensors import read_weights, write_arrays
from carpool_core.study.bundle import CODE_FILE, compute_sha256

TEMPLATES = {"lstm": RNN_TRAINING_CONFIG, "gru": RNN_TRAINING_CONFIG, "paper": PAPER_TRAINING_CONFIG}

# The templates of commit f8bf01a, which approved studies still run, by SHA-256.
_RELEASED_TEMPLATES = {
    "adb68b9e77f7dab6d5783821f5866ac2af7ed74761ee02372a7a187d1229da3f": "lstm",
    "ded0e3f132b68efa94404bdbaeb1dae17e29e390b758df7b11422af44da468fc": "gru",
    "0644a78e7a4936b9c821dbd0b28934625e235625c23e1253828958897edde2ce": "paper",
}
# The current name of each attribute of the released `paper` template, the only one whose architecture is unchanged.
# An attribute name is the first part of a safetensors key.
_RENAMED_ATTRIBUTES = {"memory": "rnn", "leave": "output_projection"}


@cache
def read_template(name: str) -> bytes:
    """Return the model.py of template `name`. Raise CarpoolError if there is no such template."""
    if name not in TEMPLATES:
        raise CarpoolError(f"There is no template called {name!r}", f"Choose from {', '.join(TEMPLATES)}")
    return files(__name__).joinpath(name, CODE_FILE).read_bytes()


def match_template(code: bytes) -> str | None:
    """Return the name of the current or released template whose bytes equal `code`, or None."""
    released_name = _RELEASED_TEMPLATES.get(compute_sha256(code))
    return next((name for name in TEMPLATES if read_template(name) == code), released_name)


def is_current_template(code: bytes) -> bool:
    """Return whether `code` is an unchanged template of this release."""
    return code in map(read_template, TEMPLATES)


def migrate_weights(weights: bytes) -> bytes:
    """Return safetensors `weights` with the keys of the released `paper` template renamed to those of the current one.

    Any other weights are returned unchanged. Raise CarpoolError if `weights` is invalid.
    """
    entries = [(key.partition("."), array) for key, array in read_weights(weights).items()]
    if any(name not in _RENAMED_ATTRIBUTES for (name, _, _), _ in entries):
        return weights
    return write_arrays({_RENAMED_ATTRIBUTES[name] + dot + suffix: array for (name, dot, suffix), array in entries})

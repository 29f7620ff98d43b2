"""Comparison of sensor, device and vehicle ids that are spelled differently but look the same to a person."""

import unicodedata
from collections.abc import Iterable

from carpool_core.errors import CarpoolError


def normalize_id(text: str) -> str:
    """Return a key that ignores letter case, Unicode form, invisible characters, and the kind and amount of spaces."""
    if not text.isascii():
        visible = "".join(character for character in text if unicodedata.category(character) != "Cf")
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", visible).casefold())
    return " ".join(text.lower().split())


def check_distinct_ids(ids: Iterable[str], kind: str, known_ids: Iterable[str] = ()) -> None:
    """Raise CarpoolError if an id in `ids` is another spelling of one in `ids` or `known_ids`.

    An id that is itself in `known_ids` is accepted, so that variants that are already stored stay usable.
    """
    known = dict.fromkeys(known_ids)
    spellings = {normalize_id(known_id): known_id for known_id in known}
    for new_id in ids:
        if new_id not in known and (other_id := spellings.setdefault(normalize_id(new_id), new_id)) != new_id:
            quote = ascii if unicodedata.normalize("NFC", new_id) == unicodedata.normalize("NFC", other_id) else repr
            raise CarpoolError(
                f"The {kind} id {quote(new_id[:60])} differs from {'the stored id ' if other_id in known else ''}"
                f"{quote(other_id[:60])} only by letter case, white space or Unicode form",
                f"Use one spelling if they are the same {kind}, or else ids that differ in a letter or digit",
            )

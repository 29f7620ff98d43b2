"""Devices that were erased entirely and not registered again. Only the audit log records them, by pseudonym."""

import json
import re
import unicodedata

from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import EVENT_TYPES, DataChangeFailed, DeviceAdding, ReadingsErased
from carpool_core.timeseries.ids import normalize_id
from carpool_datasite.home import SiteHome

_KINDS = (ReadingsErased.kind, DeviceAdding.kind, DataChangeFailed.kind)
# Selects the few log lines that are worth parsing.
_KIND_PATTERN = re.compile(f'"kind":"({"|".join(_KINDS)})"'.encode())


class WithdrawnDevices:
    """The site's withdrawn devices at the time of construction. The caller must hold the decision lock."""

    def __init__(self, site: SiteHome) -> None:
        self._pseudonymize = site.keys.pseudonymize
        self._withdrawals = _read_withdrawals(site)
        self._normalized_pseudonyms = set(self._withdrawals.values())

    def __contains__(self, name: str) -> bool:
        return self._pseudonymize(name) in self._withdrawals

    def check_spelling(self, name: str) -> None:
        """Raise CarpoolError if `name` is not withdrawn itself, but another spelling of it is."""
        if not self._withdrawals or name in self:
            return
        if self._pseudonymize(normalize_id(name)) in self._normalized_pseudonyms or (
            None in self._normalized_pseudonyms and any(spelling in self for spelling in _list_spellings(name))
        ):
            raise CarpoolError(
                f"The id {name[:60]!r} differs from that of a withdrawn device only by letter case, white space "
                "or Unicode form",
                "If it is the same device, use the earlier spelling, and erase anything stored under this one with "
                "`carpool site erase --device`. If it is another, give it an id that differs in a letter or digit",
            )


def _read_withdrawals(site: SiteHome) -> dict[str, str | None]:
    """Return the pseudonym of each withdrawn name, mapped to that of its normalized form if the log has it."""
    withdrawals: dict[str, str | None] = {}
    last_lifted: dict[str, str | None] = {}
    site.log.get_head()  # truncates a partial line left by a crash
    with site.log.path.open("rb") as lines:
        for entry in (json.loads(line) for line in lines if _KIND_PATTERN.search(line)):
            match EVENT_TYPES[entry["kind"]].from_data(entry["data"]):
                case DeviceAdding(device=pseudonym):
                    last_lifted = {pseudonym: withdrawals.pop(pseudonym)} if pseudonym in withdrawals else {}
                case DataChangeFailed(action=DeviceAdding.kind):
                    withdrawals |= last_lifted
                case ReadingsErased(device=str(pseudonym), sensors=(), start=None, end=None) as event:
                    withdrawals |= dict.fromkeys((pseudonym, *event.other_spellings), event.normalized_device)
    return withdrawals


def _list_spellings(name: str) -> set[str]:
    """Return the usual spellings of `name`, for withdrawals that were logged without a normalized form."""
    return {
        unicodedata.normalize(form, change_case(text))
        for text in (name, " ".join(name.split()), normalize_id(name))
        for change_case in (str, str.lower, str.upper, str.title, str.capitalize)
        for form in ("NFC", "NFD")
    }

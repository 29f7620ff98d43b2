"""The names of parties, including those whose cards are no longer trusted."""

import json
import mmap
import re
from contextlib import suppress

from carpool_core.identity.audit_events import PartyUntrusted
from carpool_core.identity.home import PartyHome

_UNTRUSTED_KIND_PATTERN = re.compile(f'"kind":"{PartyUntrusted.kind}"'.encode())


def load_party_names(home: PartyHome) -> dict[str, str]:
    """Return the name by id of this party and of each that it trusts or has trusted. It searches the audit log."""
    names = {}
    with (
        suppress(OSError, ValueError),  # the log may be missing or empty
        home.log.path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        for offset in [match.start() for match in _UNTRUSTED_KIND_PATTERN.finditer(content)]:
            line = content[content.rfind(b"\n", 0, offset) + 1 : content.find(b"\n", offset)]
            with suppress(ValueError, KeyError, TypeError):  # verification reports a damaged entry
                data = json.loads(line)["data"]
                names[str(data["party"])] = str(data["name"])
    return names | {card.id: card.name for card in (home.card, *home.trusted.load_cards().values())}


def find_party_name(home: PartyHome, party: str) -> str:
    """Return the present or former name of `party`, or its id if it was never trusted."""
    name = home.trusted.get_name(party)
    return load_party_names(home).get(party, party) if name == party else name

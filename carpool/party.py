"""What every party can do: create a home, trust cards, join a relay, and read or export its log."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

import pandas as pd

from carpool.event_loop import AnyPath, run_sync, to_path
from carpool.frames import build_frame, to_tuple
from carpool.progress import print_note
from carpool_auditor.export import export_log
from carpool_auditor.log.search import LogFilter, parse_datetime, search_logs
from carpool_core.common.text import escape_control_characters
from carpool_core.errors import CarpoolError
from carpool_core.identity.home import PartyHome
from carpool_core.identity.party_certificate import Role, read_card
from carpool_core.syft_adapter.enrollment import create_home
from carpool_core.transport.connection import check_relay
from carpool_core.transport.relay_config import join_relay
from carpool_core.transport.relay_factory import read_address
from carpool_datasite.monitoring.status import HomeStatus, collect_status


class Party:
    """A handle on the home at `home`. It holds no lock and no connection between calls."""

    _role: ClassVar[Role]

    def __init__(self, home: AnyPath) -> None:
        """Raise CarpoolError unless `home` is a home of this class's role."""
        self.home = to_path(home).absolute()
        self.name = self._open_party().card.name

    def __repr__(self) -> str:
        return f"<carpool.{type(self).__name__} {self.name} at {self.home}>"

    def _open_party(self) -> PartyHome:
        return PartyHome(self.home, self._role)

    @classmethod
    def create(cls, home: AnyPath, name: str) -> Self:
        """Create a home with new keys and a card. `name` identifies the party to the others."""
        return cls(create_home(to_path(home), cls._role, name).root)

    @property
    def card_path(self) -> Path:
        """The file of this party's public card."""
        return self.home / "card.json"

    @property
    def fingerprint(self) -> str:
        """The fingerprint that the other parties compare with that of the card they received."""
        return self._open_party().card.fingerprint

    def trust_cards(self, *cards: AnyPath | Party) -> pd.DataFrame:
        """Trust each card file, or the card of each party, and return `list_trusted()`."""
        paths = (card.card_path if isinstance(card, Party) else to_path(card) for card in cards)
        self._open_party().trusted.add_cards([read_card(path) for path in paths])
        return self.list_trusted()

    def list_trusted(self) -> pd.DataFrame:
        """Return the `name`, `role` and `fingerprint` of each trusted card."""
        cards = self._open_party().trusted.load_cards().values()
        rows = sorted((card.name, card.role, card.fingerprint) for card in cards)
        return pd.DataFrame(rows, columns=["name", "role", "fingerprint"])

    def untrust_card(self, name: str) -> None:
        """Stop trusting the party `name`, so that its messages are dropped."""
        self._open_party().trusted.remove_card(name)

    def join_relay(self, relay: AnyPath) -> None:
        """Use the shared directory or the NATS join file `relay`. Print a note if it is not reachable yet."""
        party = self._open_party()
        join_relay(party, read_address(to_path(relay)))
        try:
            run_sync(check_relay(party))
        except CarpoolError as error:
            print_note(f"The relay cannot be used yet. {error}")

    def get_home_status(self) -> HomeStatus:
        """Return whether the home is serving, its relay link and its warnings, as in `carpool status --json`."""
        return run_sync(collect_status(self._open_party()))

    def list_log_entries(
        self,
        *,
        study: str | None = None,
        kind: str | Sequence[str] = (),
        since: str | None = None,
        until: str | None = None,
        last: int | None = None,
    ) -> pd.DataFrame:
        """Return the matching entries of this party's audit log, oldest first, without verifying them."""
        log_filter = LogFilter(
            to_tuple(kind),
            since=parse_datetime(since) if since else None,
            until=parse_datetime(until, end_of_day=True) if until else None,
        )
        rows = search_logs(self.home / "audit.jsonl", log_filter, study, None, last)
        records = (vars(row) | {"what": escape_control_characters(row.what)} for row in rows)
        return build_frame(records, ["time", "party", "index", "kind", "study", "study_name", "what", "data"])

    def export_log(self, out: AnyPath) -> int:
        """Copy the log and the files that it names to the new directory or .zip `out`. Return the entry count."""
        return export_log(self._open_party(), to_path(out))

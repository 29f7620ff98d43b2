"""The certificates that a party trusts, one file each in `cards/`."""

import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from carpool_core.common.atomic_io import read_file
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import CardUpdated, PartiesTrusted, PartyUntrusted
from carpool_core.identity.party_certificate import PartyCertificate

if TYPE_CHECKING:
    from carpool_core.identity.home import PartyHome

_CARD_FILE_PATTERN = re.compile(r"[0-9a-f]{32}\.json")
_MAX_TIMESTAMP_GRANULARITY_NS = 3 * 10**9

type _FileKey = tuple[str, int, int, int, int]  # name, device, inode, size and change time

# By file, which the homes of a simulation share through hard links, and by content, which decides validity.
_verified_cards: WeakValueDictionary[_FileKey | bytes, PartyCertificate] = WeakValueDictionary()


def _is_settled(change_time_ns: int) -> bool:
    """Return whether any later change of a file will give it another timestamp than `change_time_ns`."""
    return time.time_ns() - change_time_ns > _MAX_TIMESTAMP_GRANULARITY_NS


def _load_card(file: os.DirEntry[str]) -> PartyCertificate:
    stat = file.stat()
    change_time_ns = stat.st_ctime_ns if stat.st_nlink == 1 else stat.st_mtime_ns  # each new link changes the ctime
    key = file.name, stat.st_dev, stat.st_ino, stat.st_size, change_time_ns  # a successor may reuse a freed inode
    if (card := _verified_cards.get(key)) is None:
        is_cacheable = _is_settled(change_time_ns)
        if (card := _verified_cards.get(content := read_file(file.path))) is None:
            card = _verified_cards[content] = PartyCertificate.parse(content, file.path)
        if is_cacheable and os.path.samestat(stat, Path(file.path).stat()):  # else it was replaced meanwhile
            _verified_cards[key] = card
    return card


class TrustStore:
    """The trusted cards of `home`. Changes are logged under its decision lock."""

    def __init__(self, home: PartyHome) -> None:
        self._home, self._directory = home, home.root / "cards"
        # The directory's ctime, or None if that is too recent to rely on, and the cards by id.
        self._cache: tuple[int | None, dict[str, PartyCertificate]] = None, {}

    def load_cards(self) -> dict[str, PartyCertificate]:
        """Return the trusted certificates currently on disk, by party id."""
        try:
            ctime_ns = self._directory.stat().st_ctime_ns
        except FileNotFoundError:
            return {}
        if (cached := self._cache)[0] == ctime_ns:
            return cached[1].copy()
        is_cacheable, cards = _is_settled(ctime_ns), {}
        for file in list(os.scandir(self._directory)):
            if _CARD_FILE_PATTERN.fullmatch(file.name):  # skip temporary files, and backups that outlive an untrust
                try:
                    card = _load_card(file)
                    cards[card.id] = card
                except CarpoolError, FileNotFoundError:
                    if Path(file.path).exists():  # otherwise it was untrusted concurrently
                        raise
        self._cache = ctime_ns if is_cacheable else None, cards
        return cards.copy()

    def get_name(self, party: str) -> str:
        """Return the name of this or a trusted party with id `party`, or else the id itself."""
        card = self._home.card if party == self._home.card.id else self.load_cards().get(party)
        return card.name if card else party

    def add_cards(
        self, cards: Sequence[PartyCertificate], *, source: TrustStore | None = None
    ) -> list[PartyCertificate]:
        """Trust `cards` and return those newly added, skipping the party's own.

        A successor replaces the party's trusted card, and an earlier card is skipped. Raise CarpoolError and
        trust none if a name or id already belongs to any other card. Files that the store `source` has for these
        cards are hard-linked where possible, which saves time and space but is not durable.
        """
        with self._home.lock_decisions_and_notify():
            by_id = self.load_cards() | {self._home.card.id: self._home.card}
            by_name = {card.name.casefold(): card for card in by_id.values()}
            added, source_cards = [], source.load_cards() if source else {}
            for card in cards:
                existing = by_name.get(card.name.casefold()) or by_id.get(card.id)
                if existing is None or (card.is_successor_of(existing) and card.id != self._home.card.id):
                    by_name[card.name.casefold()] = by_id[card.id] = card
                    added.append(card)
                elif existing != card and not existing.descends_from(card):
                    raise CarpoolError(
                        f"A different card is already known as {existing.name} ({existing.fingerprint}); "
                        f"this one is {card.name} ({card.fingerprint})",
                        f"Check the fingerprint with its owner, and run `carpool untrust {existing.name}` first "
                        "if the new one is right",
                    )
            if added:
                self._home.log.append(PartiesTrusted(parties=tuple((card.id, card.name, card.role) for card in added)))
                self._directory.mkdir(exist_ok=True)
            for card in added:
                if not (source and source_cards.get(card.id) == card and self._link_card(card, source)):
                    self._save_card(card)
        return added

    def follow_successor(self, card: PartyCertificate) -> bool:
        """Trust `card` in place of its party's card if it is the successor of that, and return whether it is."""
        with self._home.lock_decisions():
            existing = self.load_cards().get(card.id)
            if existing is None or not card.is_successor_of(existing):
                return False
            self._save_card(card)
            return True

    def _link_card(self, card: PartyCertificate, source: TrustStore) -> bool:
        if card.generation:  # `_save_card` must log it
            return False
        try:
            os.link(f"{source._directory}/{card.id}.json", f"{self._directory}/{card.id}.json")
        except OSError:  # for example, the file system has no hard links
            return False
        return True

    def _save_card(self, card: PartyCertificate) -> None:
        if card.generation:  # an auditor needs its keys to verify the heads that this party witnesses
            self._home.log.append(CardUpdated(card=card.model_dump(mode="json")))
        card.save(self._directory / f"{card.id}.json")

    def remove_card(self, name: str) -> PartyCertificate:
        """Remove and return the trusted card called `name` (any case); raise CarpoolError if absent."""
        with self._home.lock_decisions_and_notify():
            for card in self.load_cards().values():
                if card.name.casefold() == name.casefold():
                    path = self._directory / f"{card.id}.json"
                    self._home.journal.commit(path, None, PartyUntrusted(party=card.id, name=card.name))
                    return card
        raise CarpoolError(f"No card named {name!r} is trusted", "`carpool trust` lists those that are")

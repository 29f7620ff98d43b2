"""Comparison of a log with the signed heads that other parties observed."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from carpool_auditor.checks.log_verifier import LogVerifier
from carpool_auditor.cross_checks.gaps import GapCollector
from carpool_auditor.log.observed_heads import ObservedHead


@dataclass(frozen=True)
class WitnessCoverage:
    """How much of a log other parties have observed."""

    last_index: int | None = None  # of the last entry whose hash matches an observed head
    post_export_count: int = 0  # observed entries that were appended after this export


def check_against_witnesses(gaps: GapCollector, witnesses: Sequence[LogVerifier]) -> WitnessCoverage:
    """Compare the log of `gaps.verifier` with the heads that `witnesses` observed, and return the coverage.

    A rewrite or truncation is reported on that log, unless a declared restore or theft explains it. A forged head
    is reported on its witness.
    """
    verifier = gaps.verifier
    if not (chain := verifier.chain):
        return WitnessCoverage()
    last_index, max_index, party_id = -1, -1, chain.owner.id
    # The log may end before a rotation that others have followed.
    cards = [chain.owner, *(card for witness in witnesses for card in witness.peer_cards.get(party_id, ()))]
    later_keys = {key for card in cards for key in card.signing_keys}
    own_cards = (card for card in cards if card.fingerprint == chain.owner.fingerprint)
    unstolen_keys = {key for card in own_cards for key in card.signing_keys[card.stolen_key_count :]}
    conflict: tuple[ObservedHead, str] | None = None
    missing: tuple[ObservedHead, str] | None = None  # the earliest observed head past the end
    for witness in witnesses:
        if witness.owner is None or witness.owner.id == party_id:
            continue
        for head in witness.observed_heads.iter_heads(party_id):
            # With a false, higher branch, a witness would ignore all of the owner's later heads as older.
            if (chain.get_hash(head.entry_index), chain.get_branch(head.entry_index)) == (head.hash, head.branch):
                last_index = max(last_index, head.entry_index)
            elif (signing_key := chain.find_signing_key(head, later_keys)) is None:
                reason = f"it claims an entry that {verifier.name} never signed"
                witness.add_finding("witness", head.witness_index, reason)
            elif gaps.add_lost_entry(head.branch, head.entry_index, witness.name):
                continue
            elif chain.owner.stolen_key_count and signing_key not in unstolen_keys:
                verifier.stolen_key_witnesses.add(witness.name)
                verifier.stolen_key_indices.add(head.entry_index)
            elif head.entry_index < len(chain) and head.branch <= chain.get_branch(len(chain)):
                if conflict is None or head.entry_index < conflict[0].entry_index:
                    conflict = head, witness.name
            else:
                max_index = max(max_index, head.entry_index)
                if missing is None or head.observed_at < missing[0].observed_at:
                    missing = head, witness.name

    if conflict:
        head, name = conflict
        location = "at this entry" if last_index >= 0 else "at this entry or before"
        if 0 <= last_index < head.entry_index - 1:
            location += f" or between it and entry {last_index}"
        evidence = f"holds the owner's signature on another entry {head.entry_index} (its entry {head.witness_index})"
        reason = f"the log was rewritten and signed again, {location}: {name} {evidence}"
        verifier.add_finding("witness", head.entry_index, reason)
    elif missing and not verifier.is_broken:
        head, name = missing
        # No clock tolerance: it would be a window in which to truncate a log and export it.
        if verifier.exported_at and verifier.exported_at.timestamp() <= head.observed_at:
            return WitnessCoverage(last_index if last_index >= 0 else None, max(max_index + 1 - len(chain), 1))
        reason = f"the log was cut short: others saw it reach entry {max_index}"
        if verifier.exported_at:
            time = datetime.fromtimestamp(head.observed_at, UTC)
            reason += f", and {name} saw entry {head.entry_index} at {time:%F %T} UTC, before this export was taken"
        verifier.add_finding("witness", len(chain), reason)
    return WitnessCoverage(last_index if last_index >= 0 else None)


def compare_copies(first_gaps: GapCollector, second_gaps: GapCollector) -> None:
    """Report a finding unless the shorter of two copies of a log is a prefix of the longer.

    A home's log that is shorter than its export is also a finding. Entries in a declared gap are not.
    """
    first, second = first_gaps.verifier, second_gaps.verifier
    if first.chain is None or second.chain is None:
        return
    for index in range(min(first.entry_count, second.entry_count)):
        if first.chain.get_hash(index) != second.chain.get_hash(index):
            for gaps, other in ((first_gaps, second.chain), (second_gaps, first.chain)):
                if gaps.add_lost_entry(other.get_branch(index), index, "another copy of the log"):
                    gaps.add_lost_entry(other.get_branch(index), len(other) - 1, "another copy of the log")
                    return
            reason = f"its owner signed two histories: {second.source.label} has another entry {index}"
            first.add_finding("witness", index, reason)
            return
    shorter, longer = sorted((first, second), key=lambda verifier: verifier.entry_count)
    is_cut = shorter.entry_count < longer.entry_count and not shorter.is_broken
    if is_cut and shorter.source.is_home and longer.exported_at:
        reason = f"the log was cut short: its export {longer.source.label} has {longer.entry_count:,} entries"
        shorter.add_finding("witness", shorter.entry_count, reason)

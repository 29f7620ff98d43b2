"""Helpers that edit a log and re-sign it with its owner's key."""

import hashlib
import json

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.identity.home import PartyHome
from carpool_core.identity.keys import DomainTag
from carpool_core.identity.log_format import GENESIS_HASH, SignedLogHead


def read_entries(directory):
    """Return the entries of the log in `directory` as dicts."""
    return [json.loads(line) for line in (directory / "audit.jsonl").read_bytes().splitlines()]


def iter_signed_lines(home, entries):
    """Yield `entries` as log lines, with indices, hash links and signatures recomputed for `home`."""
    previous_hash = GENESIS_HASH
    for index, entry in enumerate(entries):
        fields = {key: value for key, value in entry.items() if key != "signature"}
        fields |= {"index": index, "previous": previous_hash.hex()}
        body = json.dumps(fields, separators=(",", ":")).encode()[:-1]
        previous_hash = hashlib.sha256(body).digest()
        signature = home.keys.sign(
            DomainTag.ENTRY,
            SignedLogHead.build_signed_bytes(home.card.id, index, previous_hash, entry.get("branch", 0)),
        )
        yield body + b',"signature":"' + signature.hex().encode() + b'"}\n'


def re_sign_log(directory, entries):
    """Replace the log in the home `directory` with `entries`, validly signed."""
    (directory / "audit.jsonl").write_bytes(b"".join(iter_signed_lines(PartyHome(directory), entries)))


def find_entry_index(entries, kind, occurrence=0):
    """Return the index of an entry of `kind`; `occurrence` indexes the matches."""
    return [index for index, entry in enumerate(entries) if entry["kind"] == kind][occurrence]


def insert_entry(entries, index, kind, study=None, **data):
    """Insert an entry at `index`, and return the new index of the entry that it displaced."""
    entries.insert(index, entries[index - 1] | {"kind": kind, "study": study, "data": data, "saw": []})
    return index + 1


def get_first_finding(path, **options):
    """Verify `path` and return the first finding as (rule, party, entry index)."""
    finding = verify_logs(path, **options).findings[0]
    return finding.rule, finding.party, finding.entry

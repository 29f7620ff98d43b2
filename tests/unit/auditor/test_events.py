"""The typed events against the descriptions and the logs of commit f8bf01a."""

import tarfile
from pathlib import Path

import pytest

from carpool_auditor.log.parser import parse_entry
from carpool_auditor.output.descriptions import DESCRIPTIONS, NameResolver, describe_entry
from carpool_core.identity.audit_events import EVENT_TYPES

RELEASED_HOMES = Path(__file__).parents[2] / "compatibility/f8bf01a/homes.tar.xz"
# A valid value for each field that accepts neither "x" nor 1, by field name or by (kind, field name).
SAMPLE_VALUES = {
    "card": {"role": "site", "name": "birch", "retired_keys": [{"stolen": False}]},
    "parties": [["0" * 32, "alder", "site"]],
    "packets": {"replayed": 2},
    "type": "vehicle",
    "by": "owner",
    "datasets": {"flow": {}},
    "grant": {"approver": "owner", "renews": None, "code": "0" * 64, "orchestrator": "0" * 32},
    "parameters": {"samples": 1},
    "attribution": {"user": "ann"},
    "days": [["2026-03-02", "2026-03-03"]],
    "days_over_cap": [["2026-03-04", "2026-03-04"]],
    "releases": {"0": [["2026-03-02", "2026-03-03"]]},
    "threshold_delta": 0,
    ("privacy_charged", "reason"): "study",
    "other_spellings": ["0" * 16],
    "indices": [0],
    "changes": [{"dataset": "flow", "study": None, "cause": "revocation"}],
    "seeds_of": [0],
    "keys_of": [1],
    "roster": ["0" * 32],
    ("erased", "sensors"): ["0" * 16],
    ("answered", "sites"): {"0" * 32: "approved"},
    ("missed", "sites"): ["0" * 32],
}


def test_every_event_type_has_description():
    assert DESCRIPTIONS.keys() == EVENT_TYPES.keys()


@pytest.mark.parametrize("kind", EVENT_TYPES)
def test_description_reads_only_fields_of_its_event(kind):
    fields = {
        name: SAMPLE_VALUES.get(
            (kind, name), SAMPLE_VALUES.get(name, "x" if info.annotation in (str, str | None) else 1)
        )
        for name, info in EVENT_TYPES[kind].model_fields.items()
    }
    event, template = EVENT_TYPES[kind](**fields), DESCRIPTIONS[kind]
    assert template.format_map(vars(event)) if isinstance(template, str) else template(event, NameResolver())


def test_released_entries_round_trip_through_their_events():
    with tarfile.open(RELEASED_HOMES) as archive:
        logs = [archive.extractfile(member).read() for member in archive if member.name.endswith("/audit.jsonl")]
    assert len(logs) == 9
    for entry in map(parse_entry, b"".join(logs).splitlines()):
        data = {
            key: entry.data[key] for key in entry.data.keys() - ({"policy", "occasion"} if entry.has_context else set())
        }
        assert entry.event == EVENT_TYPES[entry.kind].model_validate(data)
        assert entry.event.to_data() == data
        assert not describe_entry(entry, NameResolver()).lower().startswith(f"{entry.kind.replace('_', ' ')}:")

import json
import os
import subprocess
import sys
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.identity.audit_events import LogCreated
from carpool_core.identity.audit_log import AuditLog
from carpool_core.identity.home import PartyHome
from carpool_core.identity.keys import DomainTag, PrivateKeys
from carpool_core.identity.log_format import GENESIS_HASH, MAX_LINE_BYTES, SignedLogHead, parse_line
from tests.support.audit_log import append_raw_entry
from tests.support.mutation_strategies import mutate_bytes
from tests.unit.secure_aggregation.protocol_harness import build_settings

WRITER_SCRIPT = """
import sys, pathlib, concurrent.futures
from carpool_core.identity.home import PartyHome
from tests.support.audit_log import append_raw_entry
log = PartyHome(pathlib.Path(sys.argv[1])).log
print(flush=True)
input()
with concurrent.futures.ThreadPoolExecutor(2) as threads:
    list(threads.map(lambda number: append_raw_entry(log, "note", number=number, by=sys.argv[2]), range(40)))
"""


def read_verified_entries(home):
    entries, previous = [], GENESIS_HASH
    for index, line in enumerate(home.log.path.read_bytes().splitlines()):
        entries.append(entry := json.loads(line))
        assert (entry["index"], entry["previous"]) == (index, previous.hex())
        previous, signature = parse_line(line)
        assert home.card.verify_signature(
            DomainTag.ENTRY, SignedLogHead.build_signed_bytes(home.card.id, index, previous), signature
        )
    return entries


def test_concurrent_writers_produce_one_hash_chain(home):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[3]}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, home.root, name], **pipes) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    for writer in writers:
        writer.communicate(timeout=60)
    notes = sorted((entry["data"]["by"], entry["data"]["number"]) for entry in read_verified_entries(home)[1:])
    assert notes == [(name, number) for name in "abc" for number in range(40)]
    assert home.log.get_head().index == 120


@pytest.mark.parametrize("size", [10, 100_000])
@pytest.mark.parametrize("lost_bytes", [1, 2, 200])
def test_partially_written_entry_is_dropped(home, size, lost_bytes):
    append_raw_entry(home.log, "whole", text="x" * size)
    append_raw_entry(home.log, "torn", text="x" * size)
    os.truncate(home.log.path, home.log.path.stat().st_size - lost_bytes)
    append_raw_entry(PartyHome(home.root).log, "next")
    assert [entry["kind"] for entry in read_verified_entries(home)] == ["created", "whole", "next"]


def test_head_does_not_confirm_a_guess_of_its_entry(home):
    append_raw_entry(home.log, "note")
    append_raw_entry(home.log, "note")
    first, second = read_verified_entries(home)[1:]
    guess = {key: value for key, value in second.items() if key != "signature"}

    def hash_guess(fields):
        return sha256(json.dumps(fields, separators=(",", ":")).encode()[:-1]).digest()

    assert hash_guess(guess) == home.log.get_head().hash
    assert hash_guess(guess | {"salt": first["salt"]}) != home.log.get_head().hash
    assert len(bytes.fromhex(second["salt"])) == 16


def test_entry_text_is_escaped_to_one_line(home):
    text = 'a\n\r\u2028\x1b","signature":"'
    append_raw_entry(home.log, "note", text=text, kind="data may use any name")
    assert read_verified_entries(home)[1]["data"]["text"] == text
    assert home.log.path.read_text().replace("\n", "").isprintable()


@pytest.mark.parametrize("case", ["removed", "a directory", "emptied", "edited", "another party's"])
def test_missing_or_foreign_log_raises_write_error(home, case):
    log, content = home.log, home.log.path.read_bytes()
    append_raw_entry(log, "note")
    log.path.unlink()
    match case:
        case "a directory":
            log.path.mkdir()
        case "emptied":
            log.path.touch()
        case "edited":
            log.path.write_bytes(content.replace(b"created", b"altered"))
        case "another party's":
            AuditLog(log.path, PrivateKeys.generate()).create_log(LogCreated(card={}))
    with pytest.raises(AuditLogWriteError):
        append_raw_entry(log, "note")
    with pytest.raises(AuditLogWriteError):
        log.get_head()


def test_full_disk_rolls_back_entry_and_keeps_observed_heads(home, monkeypatch):
    before, write = home.log.path.read_bytes(), os.pwrite
    home.log.observe_head(head := SignedLogHead("b" * 32, 1, bytes(32), bytes(64)))

    def write_until_full(descriptor, content, offset):
        if offset > len(before):
            raise OSError(28, "No space left on device")
        return write(descriptor, content[:50], offset)

    with monkeypatch.context() as patch, pytest.raises(AuditLogWriteError, match="No space"):
        patch.setattr(os, "pwrite", write_until_full)
        append_raw_entry(home.log, "note")
    assert home.log.path.read_bytes() == before
    append_raw_entry(home.log, "note")
    assert read_verified_entries(home)[1]["saw"] == [head.to_json()]


def test_oversized_entry_is_not_written(home):
    with pytest.raises(CarpoolError, match="too large"):
        append_raw_entry(home.log, "note", text="x" * MAX_LINE_BYTES)
    assert len(read_verified_entries(home)) == 1


def test_new_and_conflicting_heads_are_logged_once(home):
    first = SignedLogHead("b" * 32, 1, bytes(32), bytes(64))
    second, conflicting = replace(first, index=2), replace(first, index=2, hash=b"x" * 32)
    for head in (first, first, second, first, second, conflicting):
        home.log.observe_head(head)
    home.log.flush()
    home.log.flush()
    (entry,) = read_verified_entries(home)[1:]
    assert entry["saw"] == [
        [head.party, head.index, head.hash.hex(), head.signature.hex()] for head in (first, second, conflicting)
    ]


@build_settings(200, 20_000)
@given(st.data())
def test_corrupt_tail_yields_valid_head_or_write_error(home, data):
    if home.log.get_head().index == 0:
        append_raw_entry(home.log, "note")
    first, last = home.log.path.read_bytes().splitlines(keepends=True)
    (copy := home.root / "copy").write_bytes(first + data.draw(mutate_bytes(last)))
    try:
        head = AuditLog(copy, home.keys).get_head()
    except AuditLogWriteError:
        return
    assert (head.hash, head.signature) == parse_line([first, last][head.index][:-1])

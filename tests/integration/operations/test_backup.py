"""Backup files and the backup and restore commands, with no party serving."""

import io
import json
import shutil
import stat
import tarfile
import zipfile

import pyrage
import pytest

from carpool_core.errors import CarpoolError
from carpool_core.identity.backup.archive import read_backup, write_backup
from carpool_core.identity.backup.restore import restore_backup
from carpool_core.identity.backup.snapshot import extract_snapshot
from carpool_core.syft_adapter.enrollment import create_home
from carpool_datasite.home import SiteHome
from carpool_datasite.privacy.noise_key import load_noise_key
from tests.support.commands import run_cli, run_cli_expecting_error

PASSPHRASE = "caf\N{LATIN SMALL LETTER E WITH ACUTE} at nine"


@pytest.fixture(scope="module")
def auditor_backup(tmp_path_factory):
    directory = tmp_path_factory.mktemp("backup")
    write_backup(create_home(directory / "home", "auditor", "audit-office"), directory / "backup", PASSPHRASE)
    return directory / "backup"


def read_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def test_site_is_backed_up_and_restored_whole(finished_study_directory, tmp_path, monkeypatch):
    root, backup = finished_study_directory / "sites/birch", tmp_path / "birch.backup"
    assert "CARPOOL_BACKUP_PASSPHRASE" in run_cli_expecting_error("backup", backup, home=root)
    monkeypatch.setenv("CARPOOL_BACKUP_PASSPHRASE", PASSPHRASE)
    run_cli("backup", backup, home=root)
    assert b"birch" not in backup.read_bytes()
    assert "is a home already" in run_cli_expecting_error("restore", backup, home=root)
    original = SiteHome(shutil.move(root, tmp_path / "lost"))

    output = run_cli("restore", backup, home=root)
    assert "Repeat every erasure and revocation" in output.stderr
    restored = SiteHome(root)
    assert (restored.keys, load_noise_key(restored)) == (original.keys, load_noise_key(original))
    assert restored.store.list_datasets() == original.store.list_datasets() != []
    restored_study, original_study = restored.find_study_store("trial"), original.find_study_store("trial")
    assert restored_study.get_status() == "finished"
    assert read_files(restored_study.directory) == read_files(original_study.directory) != {}
    assert {stat.S_IMODE(path.stat().st_mode) for path in (root, root / "keys.json")} == {0o700, 0o600}
    assert not list(tmp_path.rglob(".draft-*"))
    result = json.loads(run_cli("audit", "verify", finished_study_directory, "--json").stdout)
    assert [(gap["party"], gap["lost"]) for gap in result["gaps"]] == [("birch", 0)]


def test_backup_is_two_standard_age_files(auditor_backup):
    with zipfile.ZipFile(auditor_backup) as archive:
        key = pyrage.passphrase.decrypt(archive.read("key.age"), PASSPHRASE).decode().strip()
        snapshot = pyrage.decrypt(archive.read("home.tar.age"), [pyrage.x25519.Identity.from_str(key)])
    with tarfile.open(fileobj=io.BytesIO(snapshot)) as archive:
        assert sorted(archive.getnames()) == ["audit.jsonl", "card.json", "keys.json"]


def test_passphrase_may_be_typed_with_combining_accents(auditor_backup, tmp_path):
    read_backup(auditor_backup, "cafe\N{COMBINING ACUTE ACCENT} at nine", tmp_path)
    assert (tmp_path / "keys.json").exists()


def flip_snapshot_byte(content):
    """Alter the encrypted snapshot and correct the zip's checksum, so that only age can detect it."""
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        archive.writestr("key.age", source.read("key.age"))
        snapshot = source.read("home.tar.age")
        archive.writestr("home.tar.age", snapshot[:-1] + bytes([snapshot[-1] ^ 1]))
    return output.getvalue()


@pytest.mark.parametrize(
    ("change", "passphrase", "message"),
    [
        (bytes, "another", "passphrase does not open"),
        (lambda content: content[: len(content) // 2], PASSPHRASE, "damaged"),
        (lambda content: b"", PASSPHRASE, "not a backup"),
        (flip_snapshot_byte, PASSPHRASE, "damaged"),
        (lambda content: content.replace(b"carpool backup 1", b"carpool backup 2"), PASSPHRASE, "later carpool"),
    ],
)
def test_bad_backup_or_passphrase_leaves_nothing(auditor_backup, tmp_path, change, passphrase, message):
    (path := tmp_path / "backup").write_bytes(change(auditor_backup.read_bytes()))
    with pytest.raises(CarpoolError, match=message):
        restore_backup(path, passphrase, tmp_path / "home", lambda home: [])
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "member_type"),
    [
        ("../outside", tarfile.REGTYPE),
        ("{}/outside", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("pipe", tarfile.FIFOTYPE),
    ],
)
def test_snapshot_member_must_be_a_plain_file_in_the_home(tmp_path, name, member_type):
    member = tarfile.TarInfo(name.format(tmp_path))
    member.type, member.linkname = member_type, str(tmp_path)
    with tarfile.open(fileobj=(snapshot := io.BytesIO()), mode="w") as archive:
        archive.addfile(member)
    (home := tmp_path / "home").mkdir()
    with pytest.raises(tarfile.TarError, match="not a plain file"):
        extract_snapshot(io.BytesIO(snapshot.getvalue()), home)
    assert list(tmp_path.rglob("*")) == [home]


@pytest.mark.parametrize(
    ("name", "passphrase", "message"),
    [
        ("home/new", "x", "inside the home"),
        ("home", "x", "already there"),
        ("no/new", "x", "no directory"),
        ("new", "", "empty"),
    ],
)
def test_backup_refuses_a_bad_path_or_passphrase(tmp_path, name, passphrase, message):
    with pytest.raises(CarpoolError, match=message):
        write_backup(create_home(tmp_path / "home", "auditor", "audit-office"), tmp_path / name, passphrase)

"""The commands that keep a home running: backup, restore, rotate-keys and confirm-clock."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from carpool_cli.command_group import CommandGroup
from carpool_cli.options import DEFAULT_HOME, HomeOption, open_home, open_orchestrator, open_site
from carpool_cli.output import print_notes, print_result, print_status_line
from carpool_core.common.text import format_size, format_timestamp
from carpool_core.errors import CarpoolError

if TYPE_CHECKING:
    from carpool_core.identity.home import PartyHome

app = CommandGroup()

_PASSPHRASE_VARIABLE = "CARPOOL_BACKUP_PASSPHRASE"


def _read_passphrase(*, confirm: bool) -> str:
    if (passphrase := os.environ.get(_PASSPHRASE_VARIABLE)) is not None:
        return passphrase.encode(errors="backslashreplace").decode()
    if not sys.stdin.isatty():
        raise CarpoolError("There is no terminal to ask for the passphrase", f"Set {_PASSPHRASE_VARIABLE}")
    return str(typer.prompt("Passphrase", hide_input=True, confirmation_prompt=confirm, err=True))


@app.add_command("backup", example="carpool backup /mnt/backups/city-cabs-2027-01.backup")
def create_backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file outside the home.")],
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Write an encrypted copy of this home, even while it serves. Asks for, or reads, CARPOOL_BACKUP_PASSPHRASE."""
    from carpool_core.identity.backup.archive import check_backup_path, write_backup

    party = open_home(home)
    check_backup_path(party, file)
    passphrase = _read_passphrase(confirm=True)
    if party.card.role == "site":
        from carpool_datasite.privacy.noise_key import ensure_noise_key

        ensure_noise_key(open_site(home))  # a key made after a restore would give the same days new noise
    write_backup(party, file, passphrase)
    print_result(f"Backed up {party.card.name} to {file} ({format_size(file.stat().st_size)})")
    print_status_line("It holds the private keys and any readings. Later erasures do not reach it.")


def recover_role(party: PartyHome) -> list[str]:
    """Run the recovery steps for the role of the restored `party`, and return its owner's instructions."""
    from carpool_core.syft_adapter.spool_database import request_resync

    request_resync(party.root / "syft")
    match party.card.role:
        case "site":
            from carpool_datasite.restore import recover_site

            return recover_site(open_site(party.root))
        case "orchestrator":
            from carpool_orchestrator.restore import recover_orchestrator

            return recover_orchestrator(open_orchestrator(party.root))
        case "auditor":
            return ["Repeat any removal of a card made since then. Later audits are no longer on record."]


@app.add_command("restore", example="carpool restore /mnt/backups/city-cabs-2027-01.backup")
def restore_home(
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="What `carpool backup` wrote.")] = None,
    in_place: Annotated[bool, typer.Option("--in-place", help="The home was copied back by hand.")] = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Restore a backup into a new or empty home, and record that in its log. The old home must never run again."""
    from carpool_core.identity.backup.restore import restore_backup, restore_in_place

    if in_place == (file is not None):
        raise CarpoolError("Restore needs either FILE or --in-place", "See `carpool restore --help`")
    if file is None:
        result = restore_in_place(open_home(home), recover_role)
    elif not file.is_file():
        raise CarpoolError(f"There is no file {file}", "Name what `carpool backup` wrote")
    elif (home / "card.json").exists():
        raise CarpoolError(f"{home} is a home already", "Stop it and move it away first; nothing was changed")
    else:
        result = restore_backup(file, _read_passphrase(confirm=False), home, recover_role)
    party = open_home(home)
    state = "as of its copy" if in_place else f"as of {format_timestamp(result.last_used)}"
    print_result(f"Restored the {party.card.role} {party.card.name} in {party.root}, {state}")
    print_notes(["An audit will show this restore as a declared gap.", *result.instructions])


@app.add_command("rotate-keys", example="carpool rotate-keys")
def rotate_party_keys(
    stolen: Annotated[
        bool, typer.Option("--stolen", help="Someone else may have the keys: get a new fingerprint.")
    ] = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Replace this party's keys. Partners follow by themselves, unless the keys were stolen."""
    from carpool_core.identity.home import HomeLockedError
    from carpool_core.identity.key_rotation import rotate_keys

    party = open_home(home)
    try:
        rotate_keys(party, is_stolen=stolen)
    except HomeLockedError as error:
        raise CarpoolError(error.cause, "Stop it, rotate the keys, and start it again") from None
    name = party.card.name
    print_result(f"{name} has new keys", f"{'New fingerprint' if stolen else 'Fingerprint'}: {party.card.fingerprint}")
    notes = ["Partners get the new card when this party next connects, and auditors with its log."]
    if stolen:
        notes = [
            f"Send {party.root / 'card.json'} to every partner and auditor, and read them the fingerprint. "
            f"Each runs `carpool untrust {name}`, then `carpool trust CARD`. Until then the thief can pose as you.",
            "The operator of a NATS relay runs `carpool relay add CARD`.",
        ]
    print_notes([*notes, "Make a new backup: earlier ones hold keys that partners will refuse."])


@app.add_command("confirm-clock", example="carpool confirm-clock")
def confirm_clock(home: HomeOption = DEFAULT_HOME) -> None:
    """Confirm that the clock is right after a jump or a long shutdown, so that old readings expire again."""
    from datetime import UTC, datetime

    from carpool_core.identity.audit_events import ClockConfirmed

    party = open_home(home)
    with party.lock_decisions_and_notify():
        if trusted := party.log.clock.find_jump():
            party.log.append(ClockConfirmed())
            party.log.clock.trust_clock()
    now = format_timestamp(datetime.now(UTC))
    if trusted:
        print_result(f"Confirmed that it is {now}. The home was last in use at {format_timestamp(trusted)}")
    else:
        print_result(f"The clock says {now}, which needs no confirmation")

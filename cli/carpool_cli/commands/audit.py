"""`carpool audit`: export, verify, log and report."""

import sys
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from carpool_cli.command_group import CommandGroup
from carpool_cli.options import (
    DEFAULT_HOME,
    CsvOption,
    HomeOption,
    JsonOption,
    build_option,
    open_home,
    set_default_home,
)
from carpool_cli.output import print_json, print_result, print_status_line, print_table
from carpool_core.errors import CarpoolError

if TYPE_CHECKING:
    from carpool_auditor.cross_checks.result import VerificationResult

app = CommandGroup(
    "Export, verify and read audit logs, offline.", "carpool audit verify exports", callback=set_default_home
)

_LOGS_HELP = "A home, an export or its .zip, or a directory that holds several."
LogsArgument = Annotated[Path, typer.Argument(metavar="PATH", help=_LOGS_HELP)]
HomeLogsArgument = Annotated[Path | None, typer.Argument(metavar="[PATH]", help=f"{_LOGS_HELP} Default: your home.")]
PartialOption = Annotated[bool, typer.Option("--partial", help="Some parties' logs are knowingly left out.")]
AskedOption = Annotated[str | None, build_option("TIME", "When you asked for the exports. An older one then fails.")]


@app.add_command("export", example="carpool audit export --out exports/city-cabs")
def export_audit_log(
    out: Annotated[Path | None, build_option("DIR", "A new directory, or a .zip file.", "NAME-audit-TIME")] = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Copy your log and the policies and code that it names, for an auditor. No keys, no readings."""
    from carpool_auditor.export import export_log

    party = open_home(home)
    out = out or Path(f"{party.card.name}-audit-{datetime.now(UTC):%Y%m%d-%H%M%S}")
    print_result(f"Exported {export_log(party, out):,} entries to {out}")
    print_status_line(f"The auditor should see this fingerprint: {party.card.fingerprint}")


def _verify_logs(
    context: typer.Context, path: Path, home: Path, partial: bool, asked: str | None
) -> VerificationResult:
    from carpool_auditor.cross_checks.verifier import verify_logs
    from carpool_auditor.log.search import parse_datetime

    # A home is optional, but an invalid explicit --home must fail instead of being ignored.
    source = context.get_parameter_source("home")
    is_explicit = source is not None and source.name == "COMMANDLINE"
    party = open_home(home) if is_explicit or (home / "card.json").exists() else None
    auditor = party if party and party.card.role == "auditor" else None
    return verify_logs(path, auditor, partial=partial, requested_at=parse_datetime(asked) if asked else None)


def _require_verified(result: VerificationResult) -> None:
    if not result.ok:
        finding = result.findings[0]
        remedy = "Ask that party to explain it, and keep these files as they are"
        if finding.path is None:
            remedy = "Add its export, or pass --partial if you mean to leave it out"
        raise CarpoolError(f"{result.headline}. First: {finding}", remedy)


@app.add_command("verify", example="carpool audit verify exports")
def verify_audit_logs(
    context: typer.Context,
    path: LogsArgument,
    partial: PartialOption = False,
    asked: AskedOption = None,
    as_json: JsonOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Check every log under PATH, alone and against the others, and run each past policy check again."""
    result = _verify_logs(context, path, home, partial, asked)
    if as_json:
        print_json({"ok": result.ok, "complete_until": result.complete_until} | asdict(result))
    else:
        _print_verification(result)
    _require_verified(result)


def _print_verification(result: VerificationResult) -> None:
    rows = [
        (log.party, log.role, log.fingerprint, f"{log.entries:,}", f"{log.unwitnessed:,}", "ok" if log.ok else "FAILS")
        for log in result.logs
    ]
    columns = ["party", "role", "fingerprint", "entries", "unwitnessed", "log"]
    print_table(columns, rows, numeric_columns=["entries", "unwitnessed"])
    print_result("", *map(str, result.findings))
    print_result(*(f"{line}." for line in (*result.notes, *result.limitations, result.headline)))


@app.add_command("log", example="carpool audit log --kind granted --kind revoked --since 2027-01-01")
def list_log_entries(
    path: HomeLogsArgument = None,
    study: Annotated[str | None, typer.Option(help="Its name, or the start of its digest.")] = None,
    party: Annotated[str | None, typer.Option(help="Its own log if present, or else the entries that name it.")] = None,
    kind: Annotated[list[str] | None, typer.Option(help="A kind of entry. May be repeated.")] = None,
    since: Annotated[str | None, build_option("TIME", "A date or time, in UTC by default.")] = None,
    until: Annotated[str | None, build_option("TIME", "A date includes that day.")] = None,
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the latest N that match.")] = None,
    as_json: JsonOption = False,
    as_csv: CsvOption = False,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """List entries in plain words, oldest first. It does not verify them."""
    from carpool_auditor.log.search import LogFilter, parse_datetime, search_logs
    from carpool_auditor.output.formats import iter_csv_lines, iter_json_lines, iter_table_lines

    if as_json and as_csv:
        raise CarpoolError("--json and --csv cannot both be given", "Choose one")
    start = parse_datetime(since) if since else None
    end = parse_datetime(until, end_of_day=True) if until else None
    log_filter = LogFilter(tuple(kind or ()), since=start, until=end)
    rows = search_logs(path or open_home(home).root / "audit.jsonl", log_filter, study, party, last)
    formatter = iter_json_lines if as_json else iter_csv_lines if as_csv else iter_table_lines
    printed = False
    for line in formatter(rows):
        printed = bool(sys.stdout.write(line))
    if not printed:
        print_status_line("No entry matches.")


@app.add_command("report", example="carpool audit report exports --out audit.html")
def write_audit_report(
    context: typer.Context,
    path: HomeLogsArgument = None,
    out: Annotated[Path, build_option("FILE", "Where to write it.")] = Path("audit.html"),
    partial: PartialOption = False,
    asked: AskedOption = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Verify, and write a page of who was allowed what, each access to data and each finding."""
    from carpool_auditor.output.report import render_report
    from carpool_core.reporting.templates import write_page

    result = _verify_logs(context, path or open_home(home).root, home, partial, asked)
    write_page(out, render_report(result))
    print_result(f"Report: {out}")
    _require_verified(result)
    print_result(f"{result.headline}.")

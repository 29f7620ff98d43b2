"""The auditor's API."""

from datetime import datetime

from carpool.event_loop import AnyPath, to_path
from carpool.party import Party
from carpool.results import Verification
from carpool_auditor.cross_checks import verifier
from carpool_auditor.log.search import parse_datetime
from carpool_auditor.output.report import render_report
from carpool_core.identity.home import PartyHome
from carpool_core.reporting.templates import write_page


class Auditor(Party):
    """An auditor's home. Pass it to `verify_logs` to check the logs against the cards that it trusts."""

    _role = "auditor"


def verify_logs(
    path: AnyPath,
    *,
    auditor: Auditor | None = None,
    partial: bool = False,
    asked: datetime | str | None = None,
    report: AnyPath | None = None,
) -> Verification:
    """Verify the homes and exports under `path`. A finding makes the result false, and does not raise.

    With `partial`, a party's log may be missing. An export older than `asked` (UTC by default) is a finding.
    `report` is an HTML file to write. Raise CarpoolError if `path` holds no log.
    """
    home = PartyHome(auditor.home, "auditor") if auditor else None
    requested_at = parse_datetime(str(asked)) if asked else None
    result = verifier.verify_logs(to_path(path), home, partial=partial, requested_at=requested_at)
    if report:
        write_page(to_path(report), render_report(result))
    return Verification(**vars(result))

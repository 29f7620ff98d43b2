"""Routes that list, verify and export the audit log."""

import tempfile
from itertools import batched
from operator import itemgetter
from pathlib import Path
from urllib.parse import urlencode

from fastapi import APIRouter, Response
from starlette.responses import StreamingResponse

from carpool_auditor.export import export_log
from carpool_auditor.log import search
from carpool_auditor.log.discovery import LogSource
from carpool_auditor.output import formats
from carpool_auditor.output.descriptions import DESCRIPTIONS, NameResolver
from carpool_console.request_context import ContextDependency, RequestContext
from carpool_core.identity.party_names import load_party_names
from carpool_datasite.home import SiteHome

router = APIRouter()

_FILTER_FIELDS = ("study", "kind", "party", "since", "until")
_CSV_BATCH_SIZE = 1000
_VERIFY_TIMEOUT_SECONDS = 0.05  # a slower result arrives with the page's next live refresh


def _parse_filter(context: RequestContext) -> tuple[dict[str, str], search.LogFilter]:
    """Return the query parameters of the filter form, and the filter that they describe."""
    fields = {name: context.request.query_params.get(name, "") for name in _FILTER_FIELDS}
    return fields, search.LogFilter(
        kinds=(fields["kind"],) if fields["kind"] else (),
        study=fields["study"] or None,
        party_id=fields["party"] or None,
        since=search.parse_datetime(fields["since"]) if fields["since"] else None,
        until=search.parse_datetime(fields["until"], end_of_day=True) if fields["until"] else None,
    )


def _build_name_resolver(site: SiteHome) -> NameResolver:
    return NameResolver(
        load_party_names(site) | {store.digest: store.request.name for store in site.list_study_stores()}
    )


@router.get("/audit")
def show_audit_log(context: ContextDependency, before: int | None = None) -> Response:
    """Render one page of filtered entries that precede the offset `before`, and the verification result."""
    site, (fields, log_filter) = context.site, _parse_filter(context)
    page = search.read_page(site.log.path, log_filter, _build_name_resolver(site), before=before)
    verification, is_current = context.state.verifier.get_latest_result(_VERIFY_TIMEOUT_SECONDS)
    return context.render_page(
        "audit.html",
        page=page,
        before=before,
        verification=verification,
        is_current=is_current,
        fields=fields,
        query=urlencode({name: value for name, value in fields.items() if value}),
        studies=[(store.digest, str(store)) for store in reversed(site.list_study_stores())],
        parties=sorted((item for item in load_party_names(site).items() if item[0] != site.card.id), key=itemgetter(1)),
        kinds=[(kind, kind.replace("_", " ")) for kind in sorted(DESCRIPTIONS)],
    )


@router.get("/audit.csv")
def download_csv(context: ContextDependency) -> Response:
    """Stream every entry that matches the filter as CSV."""
    site, (_, log_filter) = context.site, _parse_filter(context)
    rows = search.iter_rows(LogSource(site.log.path), log_filter, _build_name_resolver(site))
    chunks = map("".join, batched(formats.iter_csv_lines(rows), _CSV_BATCH_SIZE, strict=False))
    return StreamingResponse(chunks, media_type="text/csv", headers=_build_download_headers(site, "csv"))


@router.post("/audit/export")
def download_export(context: ContextDependency) -> Response:
    """Return the audit export as a ZIP file. This is a POST because the export is itself logged."""
    site = context.site
    with tempfile.TemporaryDirectory(prefix="carpool-") as directory:
        export_log(site, path := Path(directory, f"{site.card.name}-audit.zip"))
        return Response(path.read_bytes(), media_type="application/zip", headers=_build_download_headers(site, "zip"))


def _build_download_headers(site: SiteHome, extension: str) -> dict[str, str]:
    """Return attachment headers. Party names have only letters, digits and `._-`, so need no escaping."""
    return {"Content-Disposition": f'attachment; filename="{site.card.name}-audit.{extension}"'}

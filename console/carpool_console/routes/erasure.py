"""Routes that preview and perform the erasure of readings."""

from datetime import datetime

from fastapi import APIRouter, Response

from carpool_console.request_context import ContextDependency, RequestContext
from carpool_core.common.text import format_count
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_datasite.data import operations

router = APIRouter()

_FORM_FIELDS = ("dataset", "sensors", "device", "start", "end")


@router.get("/data/erase")
def show_erasure_form(context: ContextDependency) -> Response:
    """Render the empty erasure filter form."""
    return _render_form(context)


def _render_form(context: RequestContext, error: CarpoolError | None = None) -> Response:
    store = context.site.store
    sensors_by_dataset = {name: store.get_sensor_ids(name) for name in store.get_schemas()}
    return context.render_page("erase.html", error, sensors_by_dataset=sensors_by_dataset, fields=_get_fields(context))


def _get_fields(context: RequestContext) -> dict[str, str]:
    """Return the form's fields, with the ticked sensors added to the typed ones."""
    fields = context.get_form_fields(_FORM_FIELDS)
    if ticked := [sensor for sensor in context.form.getlist("ticked") if isinstance(sensor, str)]:
        fields["sensors"] = "\n".join(dict.fromkeys(filter(None, [*fields["sensors"].strip().split("\n"), *ticked])))
    return fields


def _parse_erasure_filter(context: RequestContext) -> ErasureFilter:
    """Parse the form. Whitespace-only fields are rejected later; omitting one would erase more."""
    fields = _get_fields(context)
    try:
        start, end = (datetime.fromisoformat(fields[name]) if fields[name] else None for name in ("start", "end"))
    except ValueError:
        raise CarpoolError("A time cannot be read", "Write it like 2026-03-01 14:30") from None
    sensors = tuple(line.strip() for line in fields["sensors"].strip().split("\n")) if fields["sensors"] else ()
    return ErasureFilter(fields["dataset"] or None, sensors, fields["device"] or None, start, end)


@router.post("/data/erase/preview")
def show_erasure_preview(context: ContextDependency) -> Response:
    """Render the counts that the submitted filter would erase; change nothing."""
    return _render_preview(context)


def _render_preview(context: RequestContext, page_error: CarpoolError | None = None) -> Response:
    try:
        erasure_filter = _parse_erasure_filter(context)
        counts = operations.preview_erasure(context.site, erasure_filter)
    except CarpoolError as error:
        return _render_form(context, error)
    fields = _get_fields(context) | {"shown": repr(counts)}
    return context.render_page(
        "erase_confirm.html", page_error, erasure_filter=erasure_filter, counts=counts, fields=fields
    )


@router.post("/data/erase")
def submit_erasure(context: ContextDependency) -> Response:
    """Erase the matching readings if their counts are those shown, else ask again.

    Any pending upload is discarded, since it may contain them.
    """
    try:
        erasure_filter = _parse_erasure_filter(context)
        if repr(counts := operations.preview_erasure(context.site, erasure_filter)) != context.get_form_field("shown"):
            raise operations.ErasureChangedError
        erased = operations.erase_readings(context.site, erasure_filter, expected=counts)
    except operations.ErasureChangedError as error:
        return _render_preview(context, error)
    except CarpoolError as error:
        return _render_form(context, error)
    context.state.form_history.discard_pages()
    context.state.pending_upload.discard()
    return context.redirect_with_message("/data", f"Erased {format_count(erased.reading_count, 'reading')}.")

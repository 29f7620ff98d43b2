"""Routes that check uploaded files as `data check` does, ask about what is ambiguous, and store them.

Every form redirects to a page that shows the pending upload, so that Back and reloading resubmit nothing.
"""

from fastapi import APIRouter, Response

from carpool_console import upload_fields
from carpool_console.pending_upload import UPLOAD_TTL_MINUTES, PendingUpload, create_token, load_upload
from carpool_console.request_context import ContextDependency, RequestContext
from carpool_core.common.text import format_count
from carpool_core.common.time import to_datetime
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.limits import MAX_FILE_BYTES, MIB
from carpool_core.timeseries.importers.questions import ReadQuestionError
from carpool_core.timeseries.importers.readings import read_readings
from carpool_core.timeseries.importers.result import ImportResult
from carpool_core.timeseries.storage.store import StoreDisagreementError
from carpool_datasite.data import import_messages, operations

router = APIRouter()

_UPLOAD_PATH = "/data/upload"


@router.get("/data/add")
def show_upload_form(context: ContextDependency, expired: bool = False) -> Response:
    """Render the file picker and the read options; `expired` adds that an upload is no longer pending."""
    causes = f"it was stored, dropped or changed, {UPLOAD_TTL_MINUTES} minutes passed, or something was erased since"
    error = CarpoolError(f"That file is no longer waiting: {causes}", "Choose it again") if expired else None
    return _render_page(context, "upload.html", error, answers={})


@router.post("/data/check")
def receive_upload(context: ContextDependency) -> Response:
    """Make the uploaded files the pending upload, and parse them."""
    files, position_files = context.get_form_files("files"), context.get_form_files("sensors")
    cache, upload = context.state.pending_upload, PendingUpload([], None, context.site.store.get_erasure_count())
    with cache.lock:
        cache.discard()
        try:
            upload.files, upload.positions = list(map(load_upload, files)), next(map(load_upload, position_files), None)
        except CarpoolError as error:
            upload.error = error.with_traceback(None)
        _parse_upload(context, upload)
        cache.put(upload)
    return context.redirect_with_message(_UPLOAD_PATH, "")


@router.post("/data/answer")
def answer_question(context: ContextDependency) -> Response:
    """Parse the pending upload again with the submitted options."""
    with context.state.pending_upload.lock:
        if not (upload := _get_upload(context)) or upload.id != context.get_form_field("upload"):
            return _redirect_as_expired(context)
        upload.error = None
        _parse_upload(context, upload)
    return context.redirect_with_message(_UPLOAD_PATH, "")


def _parse_upload(context: RequestContext, upload: PendingUpload) -> None:
    upload.answers = {name: context.get_form_field(name).strip() for name in upload_fields.OPTION_FIELDS}
    for name in upload_fields.JOINED_OPTIONS:
        second_column = context.get_form_field(name + upload_fields.SECOND_COLUMN_SUFFIX)
        upload.answers[name] = "+".join(filter(None, (upload.answers[name], second_column)))
    upload.imported, upload.replacement, upload.ticket = None, None, create_token()
    if upload.error:
        return
    try:
        options = upload_fields.parse_read_options(upload.answers)
        imported = read_readings(upload.files, options, sensors_path=upload.positions)
        upload.dataset, upload.imported = imported.table.measure, imported
    except CarpoolError as error:
        upload.error = error.with_traceback(None)


@router.get(_UPLOAD_PATH)
def show_upload(context: ContextDependency) -> Response:
    """Render the pending upload's question or preview, or the file picker if there is none."""
    with context.state.pending_upload.lock:
        if not (upload := _get_upload(context)) or not upload.files:
            return _render_page(
                context, "upload.html", upload.error if upload else None, answers=upload.answers if upload else {}
            )
        values = {"upload": upload, "answers": upload.answers}
        if not (imported := upload.imported):
            question = upload.error if isinstance(upload.error, ReadQuestionError) else None
            return _render_page(
                context, "upload_question.html", None if question else upload.error, question=question, **values
            )
        change, timezone = upload.replacement, imported.table.timezone
        period = change and [to_datetime(time, timezone).replace(tzinfo=None) for time in (change.start, change.end)]
        return _render_page(
            context,
            "upload_preview.html",
            upload.error,
            datasets=[summary.name for summary in context.site.store.list_datasets()],
            suspect_lines=import_messages.describe_suspect_readings(imported.table),
            period=period,
            **values,
        )


def _render_page(context: RequestContext, template: str, error: CarpoolError | None, **values: object) -> Response:
    replace_flags = upload_fields.replace_flags
    error = error and CarpoolError(replace_flags(error.cause), replace_flags(error.remedy))
    values |= {"option_fields": upload_fields.OPTION_FIELDS, "joined_options": upload_fields.JOINED_OPTIONS}
    values |= {"replace_flags": replace_flags, "max_mib": MAX_FILE_BYTES // MIB, "ttl_minutes": UPLOAD_TTL_MINUTES}
    return context.render_page(template, error, **values)


def _get_upload(context: RequestContext) -> PendingUpload | None:
    return context.state.pending_upload.get(context.site.store.get_erasure_count())


def _redirect_as_expired(context: RequestContext) -> Response:
    return context.redirect_with_message("/data/add?expired=true", "")


@router.post("/data/store")
def store_upload(context: ContextDependency) -> Response:
    """Add the pending upload to the submitted dataset, or replace its period if the form confirms that.

    A repeated submission stores nothing, and gets the message of the first.
    """
    cache, ticket, dataset = (
        context.state.pending_upload,
        context.get_form_field("ticket"),
        context.get_form_field("dataset").strip(),
    )
    with cache.lock:
        if message := cache.last_outcome.get((ticket, dataset)):
            return context.redirect_with_message("/data", message)
        if not (upload := _get_upload(context)) or not upload.imported or upload.ticket != ticket:
            return _redirect_as_expired(context)
        try:
            message = _store_or_preview(context, upload, upload.imported, dataset)
        except CarpoolError as error:
            upload.error, upload.replacement = error.with_traceback(None), None
        if not message:
            return context.redirect_with_message(_UPLOAD_PATH, "")
        cache.discard(upload.id)
        if erased := operations.enforce_retention(context.site):
            message += f" Erased {format_count(erased.reading_count, 'reading')} older than the policy keeps."
        cache.last_outcome = {(ticket, dataset): message}
    return context.redirect_with_message("/data", message)


def _store_or_preview(
    context: RequestContext, upload: PendingUpload, imported: ImportResult, dataset: str
) -> str | None:
    """Store `imported` and return the message, or set `upload.replacement` and return None if the owner must decide."""
    site, table, blank_mask = context.site, imported.full_table, imported.blank_mask
    shown = upload.replacement if dataset == upload.dataset else None
    upload.dataset, upload.error = dataset, None
    # The form repeats the counts that it showed, so that the owner is asked again if the store changed since.
    confirmed = context.get_form_field("replacement")
    if not confirmed and not shown:
        try:
            added = operations.import_readings(site, dataset, table, blank_mask=blank_mask)
        except StoreDisagreementError:
            pass
        else:
            kept_text = (
                f" Kept {format_count(added.kept_device_count, 'reading')} from devices where the file has a blank."
            )
            return (
                f"{import_messages.describe_insertion(added, dataset)}.{kept_text if added.kept_device_count else ''}"
            )
    upload.replacement = preview = operations.preview_replacement(site, dataset, table, blank_mask=blank_mask)
    if confirmed != repr(preview):
        return None
    result = operations.replace_readings(site, dataset, table, blank_mask=blank_mask, expected=preview)
    return f"Replaced the period in {dataset}: {import_messages.describe_replacement(result)}."


@router.post("/data/drop")
def discard_upload(context: ContextDependency) -> Response:
    """Discard the pending upload if it is the one that the form names."""
    if (upload := _get_upload(context)) and upload.ticket == context.get_form_field("ticket"):
        context.state.pending_upload.discard(upload.id)
    return context.redirect_with_message("/data", "Nothing was stored.")

"""Routes that download the site's card, trust and untrust other cards, and join a relay."""

import asyncio
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fastapi import APIRouter, Response

from carpool_console.request_context import ContextDependency, RequestContext
from carpool_core.common.text import format_list
from carpool_core.errors import CarpoolError
from carpool_core.identity.party_certificate import MAX_CARD_BYTES, read_card
from carpool_core.transport.connection import check_relay
from carpool_core.transport.relay_address import RelayAddress
from carpool_core.transport.relay_config import join_relay
from carpool_core.transport.relay_factory import MAX_JOIN_FILE_BYTES, read_address
from carpool_datasite.setup_status import get_setup_status

router = APIRouter()


@router.get("/partners")
def show_partners(context: ContextDependency) -> Response:
    """Render the site's card, the trusted cards and the relay."""
    return _render_partners(context)


def _render_partners(context: RequestContext, error: CarpoolError | None = None) -> Response:
    site, unlisted_ids = context.site, set()
    cards = sorted(site.trusted.load_cards().values(), key=lambda card: (card.role, card.name))
    with suppress(CarpoolError):  # the policy page shows the error
        partners = site.read_policy().original.partners
        for role, names in (("orchestrator", partners.orchestrators), ("site", partners.sites)):
            if not isinstance(names, str):
                unlisted_ids |= {card.id for card in cards if card.role == role and card.name not in names}
    relay = get_setup_status(site).relay
    return context.render_page("partners.html", error, cards=cards, unlisted_ids=unlisted_ids, relay=relay)


def _redirect_to_next_step(context: RequestContext, message: str) -> Response:
    return context.redirect_with_message("/partners" if get_setup_status(context.site).is_complete else "/", message)


def _parse_public_file[T](read: Callable[[Path], T], name: str | None, content: bytes) -> T:
    """Apply `read` to a temporary file with `content`, which must hold no secret. An error calls the file `name`."""
    with tempfile.TemporaryDirectory(prefix="carpool-") as directory:
        (path := Path(directory, "upload")).write_bytes(content)
        try:
            return read(path)
        except CarpoolError as error:
            raise CarpoolError(error.cause.replace(str(path), (name or "")[:80]), error.remedy) from None


@router.get("/partners/card")
def download_card(context: ContextDependency) -> Response:
    """Return the site's public card as a file."""
    card = context.site.card
    headers = {"Content-Disposition": f'attachment; filename="{card.name}.card"'}
    return Response(card.to_json(), media_type="application/octet-stream", headers=headers)


@router.post("/partners/check")
def show_fingerprints(context: ContextDependency) -> Response:
    """Render the fingerprints of the uploaded cards for comparison; trust none."""
    try:
        files = context.get_form_files("cards")
        cards = [_parse_public_file(read_card, file.filename, file.file.read(MAX_CARD_BYTES + 1)) for file in files]
    except CarpoolError as error:
        return _render_partners(context, CarpoolError(error.cause, "Ask its owner to send the card again"))
    if not (cards := [card for card in dict.fromkeys(cards) if card.id != context.site.card.id]):
        return _render_partners(context, CarpoolError("No other party's card was chosen", "Choose a partner's card"))
    return context.render_page("trust_confirm.html", cards=cards)


@router.post("/partners/trust")
def trust_cards(context: ContextDependency) -> Response:
    """Trust the cards whose fingerprints the owner confirmed."""
    try:
        texts = [text for text in context.form.getlist("card") if isinstance(text, str)]
        if not (cards := [_parse_public_file(read_card, "A ticked entry", text.encode()) for text in texts]):
            raise CarpoolError("No card was ticked, so none was trusted", "Go back and tick those that match")
        context.site.trusted.add_cards(cards)
    except CarpoolError as error:
        return _render_partners(context, error)
    return _redirect_to_next_step(context, f"Trusted {format_list((card.name for card in cards), limit=8)}.")


@router.get("/partners/untrust")
def confirm_untrust(context: ContextDependency, party: str = "") -> Response:
    """Render the confirmation form for the party with the id `party`; change nothing."""
    if not (card := context.site.trusted.load_cards().get(party)):
        return context.redirect_with_message("/partners", "")
    return context.render_page("untrust.html", trusted_card=card)


@router.post("/partners/untrust")
def untrust_card(context: ContextDependency) -> Response:
    """Stop trusting the submitted party, if it is still trusted."""
    if not (card := context.site.trusted.load_cards().get(context.get_form_field("party"))):
        return context.redirect_with_message("/partners", "That party is not trusted.")
    context.site.trusted.remove_card(card.name)
    return context.redirect_with_message("/partners", f"Stopped trusting {card.name}.")


def _read_relay_address(context: RequestContext) -> RelayAddress:
    files, directory = context.get_form_files("join_file"), context.get_form_field("directory").strip()
    if len(files) + bool(directory) != 1:
        raise CarpoolError("No relay was joined", "Give either a join file or a shared directory")
    if files:
        return _parse_public_file(read_address, files[0].filename, files[0].file.read(MAX_JOIN_FILE_BYTES))
    if not directory.startswith("/"):
        raise CarpoolError(f"{directory[:80]!r} is not a full path", "Give the directory's path from /")
    return read_address(Path(directory))


@router.post("/partners/join")
def submit_relay(context: ContextDependency) -> Response:
    """Join the submitted relay, and report whether it accepts this site."""
    try:
        if (address := _read_relay_address(context)) != get_setup_status(context.site).relay:
            join_relay(context.site, address)
    except CarpoolError as error:
        return _render_partners(context, error)
    return check_connection(context)


@router.post("/partners/relay")
def check_connection(context: ContextDependency) -> Response:
    """Connect once to the joined relay, and report the result."""
    try:
        with context.site.lock_process():  # a second connection would compete for the mailbox
            asyncio.run(check_relay(context.site))
    except CarpoolError as error:
        return _render_partners(
            context, CarpoolError(f"The relay is saved, but was not reached: {error.cause}", error.remedy)
        )
    return _redirect_to_next_step(context, "Joined the relay. It accepts this site.")

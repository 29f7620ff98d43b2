"""The commands that every party has: init, card, trust, untrust and join."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from carpool_cli import runtime
from carpool_cli.command_group import CommandGroup
from carpool_cli.options import DEFAULT_HOME, HomeOption, JsonOption, build_option, open_home
from carpool_cli.output import print_json, print_result, print_status_line, print_table
from carpool_core.errors import CarpoolError

app = CommandGroup()

CardsArgument = Annotated[list[Path] | None, typer.Argument(metavar="[CARD]...", help="With none, list those trusted.")]


@app.add_command("init", example="carpool init site city-cabs")
def init_party(
    role: Annotated[Literal["site", "orchestrator", "auditor"], typer.Argument(help="What this party is.")],
    name: Annotated[str, typer.Argument(help="How the others will know it.")],
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Make a party's home, with its keys and its card."""
    from carpool_core.syft_adapter.enrollment import create_home

    party = create_home(home, role, name)
    print_result(f"Made the {role} {name} in {party.root}")
    print_result(f"Card, to send to the others: {party.root / 'card.json'}")
    print_result(f"Fingerprint, to read to them: {party.card.fingerprint}")


@app.add_command("card", example="carpool card --out city-cabs.card")
def print_card(
    out: Annotated[Path | None, build_option("FILE", "Write it to a new file.")] = None, home: HomeOption = DEFAULT_HOME
) -> None:
    """Print this party's public card. It holds no secret."""
    card = open_home(home).card
    if out:
        with out.open("xb") as file:
            file.write(card.to_json())
    else:
        typer.echo(card.to_json(), nl=False)
    print_status_line(f"{card.name}: {card.fingerprint}")


@app.add_command("trust", example="carpool trust cards/*.card")
def trust_parties(cards: CardsArgument = None, as_json: JsonOption = False, home: HomeOption = DEFAULT_HOME) -> None:
    """Trust other parties' cards. Compare each fingerprint with its owner by phone."""
    from carpool_core.identity.party_certificate import read_card

    party = open_home(home)
    new_cards = [read_card(path) for path in cards or []]
    party.trusted.add_cards(new_cards)
    listed_cards = [card for card in party.trusted.load_cards().values() if card in new_cards or not cards]
    rows = sorted((card.name, card.role, card.fingerprint) for card in listed_cards)
    if as_json:
        print_json([dict(zip(("name", "role", "fingerprint"), row, strict=True)) for row in rows])
    elif rows:
        print_table(["trusted", "role", "fingerprint"], rows)
    else:
        print_status_line("No other party's card is trusted. Run `carpool trust CARD`.")


@app.add_command("untrust", example="carpool untrust north-roads")
def untrust_party(
    name: Annotated[str, typer.Argument(help="A trusted party.")], home: HomeOption = DEFAULT_HOME
) -> None:
    """Stop trusting a card. From now on all that comes from that party is dropped."""
    print_result(f"No longer trusting {open_home(home).trusted.remove_card(name).name}")


@app.add_command("join", example="carpool join join.json")
def configure_relay(
    relay: Annotated[Path, typer.Argument(metavar="DIR-OR-FILE", help="A shared directory, or a join file.")],
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Choose the relay that carries this party's messages."""
    from carpool_core.transport.connection import check_relay
    from carpool_core.transport.relay_config import join_relay
    from carpool_core.transport.relay_factory import read_address

    party, address = open_home(home), read_address(relay)
    join_relay(party, address)
    print_result(f"{party.card.name} now uses the relay at {address}")
    try:
        runtime.run_coroutine(check_relay(party))
    except CarpoolError as error:  # the relay may not be running yet, or may not have admitted this party
        print_status_line(f"It cannot be used yet. {error}")

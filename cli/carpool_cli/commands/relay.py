"""`carpool relay`: set up the NATS server that carries messages between machines."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from carpool_cli.command_group import CommandGroup
from carpool_cli.options import JsonOption, build_option
from carpool_cli.output import print_json, print_result, print_status_line, print_table

if TYPE_CHECKING:
    from carpool_core.transport.nats.admin.server_directory import RelayServerDirectory

app = CommandGroup(
    "Set up the NATS server that carries messages between machines.", "carpool relay init --host relay.example.org"
)

DirectoryOption = Annotated[Path, typer.Option("--dir", envvar="CARPOOL_RELAY", help="The relay's directory.")]
DEFAULT_DIRECTORY = Path("relay")


@app.add_command("init", example="carpool relay init --host relay.example.org")
def init_relay(
    directory: DirectoryOption = DEFAULT_DIRECTORY,
    host: Annotated[
        list[str] | None, build_option(None, "The name that parties connect to. Give three for a cluster.", "localhost")
    ] = None,
    port: Annotated[list[int] | None, build_option(None, "The port for parties: one, or one per host.", "4222")] = None,
    cluster_port: Annotated[list[int] | None, build_option(None, "The port between cluster servers.", "6222")] = None,
    listen: Annotated[
        str | None, build_option(None, "The address to listen on.", "all, or loopback for a loopback host")
    ] = None,
) -> None:
    """Write the server's configuration, its TLS certificates and the join file."""
    from carpool_core.transport.nats.admin.node_addresses import build_nodes

    relay = _open_relay(directory)
    relay.create(build_nodes(host or ["localhost"], port or [4222], cluster_port or [6222], listen))
    print_result(f"Join file, for every party: {relay.join_file}")
    for node, config in zip(relay.config.nodes, relay.config_files, strict=True):
        print_result(f"Start {node.host}:{node.port} with: nats-server -c {shlex.quote(str(config))}")
    if not host:
        print_status_line("Only this machine can reach localhost. For parties elsewhere, make the relay with --host.")
    print_status_line(f"Next, admit each party: carpool relay add CARD --dir {shlex.quote(str(directory))}")


@app.add_command("add", example="carpool relay add city-cabs.card roads.card")
def add_parties(
    cards: Annotated[list[Path], typer.Argument(help="The parties' cards.")],
    directory: DirectoryOption = DEFAULT_DIRECTORY,
) -> None:
    """Admit parties, whether or not the server is running."""
    from carpool_core.identity.party_certificate import read_card

    parties = [read_card(path) for path in cards]
    relay = _open_relay(directory)
    reloaded_count = relay.admit_parties(parties)
    print_result(*(f"Admitted {card.name} ({card.fingerprint})" for card in parties))
    _print_reload_status(relay, reloaded_count)


@app.add_command("remove", example="carpool relay remove city-cabs")
def remove_party(
    name: Annotated[str, typer.Argument(help="The party's name.")], directory: DirectoryOption = DEFAULT_DIRECTORY
) -> None:
    """Revoke a party's access."""
    relay = _open_relay(directory)
    reloaded_count = relay.remove_party(name)
    print_result(f"Removed {name}")
    _print_reload_status(relay, reloaded_count)


@app.add_command("list", example="carpool relay list --json")
def list_parties(directory: DirectoryOption = DEFAULT_DIRECTORY, as_json: JsonOption = False) -> None:
    """List the parties that are admitted."""
    relay = _open_relay(directory)
    members = relay.config.members
    if not relay.is_config_current:
        print_status_line("The server's configuration is out of date. Rewrite it with `carpool relay renew`.")
    if as_json:
        print_json([{"name": member.name, "id": member.id} for member in members])
    else:
        print_table(["name", "fingerprint"], [(member.name, member.get_fingerprint()) for member in members])


@app.add_command("renew", example="carpool relay renew")
def renew_certificate(directory: DirectoryOption = DEFAULT_DIRECTORY) -> None:
    """Give the server a new certificate, and rewrite its configuration. Join files stay valid."""
    relay = _open_relay(directory)
    reloaded_count = relay.renew_certificate()
    print_result("Renewed the certificate for three years")
    _print_reload_status(relay, reloaded_count)


def _open_relay(directory: Path) -> RelayServerDirectory:
    from carpool_core.transport.nats.admin.server_directory import RelayServerDirectory

    return RelayServerDirectory(directory)


def _print_reload_status(relay: RelayServerDirectory, reloaded_count: int) -> None:
    idle_text = "No server is running here. The change applies when it starts."
    print_status_line("The running server was reloaded." if reloaded_count else idle_text)
    if len({node.host for node in relay.config.nodes}) > 1:
        print_status_line("Run the same command on the cluster's other machines.")

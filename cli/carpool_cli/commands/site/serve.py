"""`carpool site serve` and `carpool site console`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from carpool_cli import runtime
from carpool_cli.command_group import CommandGroup
from carpool_cli.options import DEFAULT_HOME, HomeOption, build_option, open_site
from carpool_cli.output import print_result, print_status_line
from carpool_core.errors import CarpoolError

app = CommandGroup()

_INTAKE_HELP = "Take devices' batches over HTTP. A port alone is for this machine; an address needs TLS."
_API_HELP = "Serve forecasts, /healthz and /metrics over HTTP. A port alone is for this machine; an address needs TLS."


@app.add_command("serve", example="carpool site serve --intake 8470")
def serve_site(
    intake: Annotated[str | None, build_option("[ADDRESS:]PORT", _INTAKE_HELP)] = None,
    api: Annotated[str | None, build_option("[ADDRESS:]PORT", _API_HELP)] = None,
    tls_cert: Annotated[Path | None, build_option("FILE", "The certificate and its chain for both, as PEM.")] = None,
    tls_key: Annotated[Path | None, build_option("FILE", "Its private key, as PEM.")] = None,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Take requests, train approved studies and forecast, until stopped. It opens no port unless asked."""
    from carpool_core.transport.relay_config import load_relay_address
    from carpool_core.worker.host.model_server import open_fork_server
    from carpool_datasite.http_server.bind_address import BindAddress
    from carpool_datasite.service import run_site_service

    site = open_site(home)
    address = load_relay_address(site)
    if intake is None and api is None and (tls_cert or tls_key):
        raise CarpoolError(
            "--tls-cert and --tls-key are for the intake or the API", "Add --intake or --api ADDRESS:PORT"
        )
    bind_address = None if intake is None else BindAddress.parse(intake, tls_cert, tls_key)
    api_address = None if api is None else BindAddress.parse(api, tls_cert, tls_key, option="--api")

    def on_listening(url: str) -> None:
        print_status_line(f"Devices can send to {url}; {url}/docs says how.")

    def on_api_listening(url: str) -> None:
        print_status_line(f"The API is at {url}; {url}/docs describes it.")

    def on_ready() -> None:
        print_status_line(f"{site.card.name} is serving through {address}. Stop it with Ctrl-C.")
        try:
            site.read_policy()
        except CarpoolError as error:
            print_status_line(str(error))

    async def serve_with_workers() -> None:
        async with open_fork_server() as fork_server:
            await run_site_service(
                site,
                fork_server,
                ingestion_address=bind_address,
                on_listening=on_listening,
                api_address=api_address,
                on_api_listening=on_api_listening,
                on_ready=on_ready,
            )

    runtime.configure_logging()
    with suppress(KeyboardInterrupt):
        runtime.run_coroutine(serve_with_workers())


@app.add_command("console", example="carpool site console")
def run_console(
    port: Annotated[int, build_option("N", "On 127.0.0.1.", "any free one", min=0, max=65535)] = 0,
    home: HomeOption = DEFAULT_HOME,
) -> None:
    """Review, approve, erase and audit in a browser on this machine. Prints a link that works once."""
    from carpool_console.server import serve_console

    site = open_site(home)

    def on_ready(login_url: str) -> None:
        print_result(login_url)
        print_status_line(f"Open this link for the console of {site.card.name}. It works once. Stop with Ctrl-C.")

    sys.setswitchinterval(0.0005)  # keeps pages responsive while a thread verifies a long log
    with suppress(KeyboardInterrupt):
        runtime.run_coroutine(serve_console(site, port, on_ready))

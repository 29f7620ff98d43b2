"""The entry point: registers the commands and prints each expected error as one line."""

import os
import sys
from typing import Annotated

import typer

from carpool_cli.command_group import CommandGroup
from carpool_cli.commands import audit, data, identity, maintenance, relay, simulate, status, study, study_run
from carpool_cli.commands.site import data as site_data
from carpool_cli.commands.site import devices, forecast, models, privacy, requests, serve, sharing, tokens
from carpool_cli.options import GroupHomeOption, set_default_home
from carpool_cli.output import print_result, print_status_line
from carpool_core.common.allocator import tune_allocator
from carpool_core.errors import CarpoolError

app = CommandGroup("Train one traffic forecaster together, while every reading stays with its owner.", "carpool demo")
site_app = CommandGroup("An owner's commands.", "carpool site requests", callback=set_default_home)
study_app = CommandGroup("An operator's commands.", "carpool study new rush-hour", callback=set_default_home)

for module in (simulate, identity, status, maintenance):
    app.add_typer(module.app)
for module in (site_data, serve, requests, forecast, models, devices, sharing, tokens, privacy):
    site_app.add_typer(module.app)
for module in (study, study_run):
    study_app.add_typer(module.app)
groups = {"site": site_app, "study": study_app, "audit": audit.app, "data": data.app, "relay": relay.app}
for name, group in groups.items():
    app.add_typer(group, name=name)


def _print_version(context: typer.Context, is_requested: bool) -> None:
    if is_requested and not context.resilient_parsing:  # shell completion must print only candidates
        from importlib.metadata import version

        print_result(f"carpool {version('carpool')}")
        raise typer.Exit


_VERSION_OPTION = typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")


@app.callback()
def _apply_global_options(home: GroupHomeOption = None, version: Annotated[bool, _VERSION_OPTION] = False) -> None:
    set_default_home(home)


def _check_arguments() -> None:
    """Raise CarpoolError if an argument is not valid UTF-8; arguments are stored, logged and sent."""
    for argument in sys.argv[1:]:
        if any("\udc80" <= character <= "\udcff" for character in argument):
            raise CarpoolError(f"{argument!r} is not UTF-8", "Rename the file, or set the terminal to UTF-8")


def main() -> None:
    """Run the command in `sys.argv` and exit; on failure, print one line to stderr and exit nonzero."""
    tune_allocator()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each further thread spins for 0.1 s when numpy is imported
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # finding them reads every package's metadata
    try:
        _check_arguments()
        sys.exit(typer.main.get_command(app).main(prog_name="carpool", standalone_mode=False))
    except CarpoolError as error:
        message, exit_code = str(error), 1
    except typer.Abort:
        message, exit_code = "Stopped. Nothing was changed.", 1
    except typer.TyperException as error:
        if not error.format_message():  # Typer already printed the help
            sys.exit(error.exit_code)
        command = context.command_path if (context := getattr(error, "ctx", None)) else "carpool"
        message, exit_code = f"{error.format_message().rstrip('.')}. See `{command} --help`.", error.exit_code
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        file_exists = isinstance(error, FileExistsError)
        remedy = "Name a new file" if file_exists else "Check the path, its permissions and the free space"
        message, exit_code = f"{prefix}{error.strerror or error}. {remedy}.", 1
    print_status_line(f"carpool: {message}")
    sys.exit(exit_code)

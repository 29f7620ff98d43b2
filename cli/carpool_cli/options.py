"""Typer options and helpers shared by commands. Slow imports are deferred until a command needs them."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from carpool_core.identity.home import PartyHome
    from carpool_datasite.home import SiteHome
    from carpool_orchestrator.home import OrchestratorHome

DEFAULT_HOME = Path.home() / ".carpool"


def _expand_home(home: Path) -> Path:
    """Expand the tilde in `--home=~/x`, which shells do not. An unknown `~user` is left unchanged."""
    return Path(os.path.expanduser(home))  # noqa: PTH111


def build_option(metavar: str | None, help_text: str, default: str | bool = True, **settings: Any) -> Any:
    """Return a Typer option named after its parameter. A string `default` is shown in place of the default value."""
    return typer.Option(metavar=metavar, help=help_text, show_default=default, **settings)


_HOME_HELP = "This party's directory."
HomeOption = Annotated[
    Path, build_option("DIR", _HOME_HELP, "~/.carpool", envvar="CARPOOL_HOME", callback=_expand_home)
]
GroupHomeOption = Annotated[Path | None, build_option("DIR", _HOME_HELP)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
CsvOption = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
StudyArgument = Annotated[str, typer.Argument(metavar="STUDY", help="Its name, or the start of its digest.")]


HolidaysOption = Annotated[str | None, build_option("CODE", "Such as AU-VIC, or none.", "the time zone's country")]


def set_default_home(home: GroupHomeOption = None) -> None:
    """Make a --home that precedes the command name the default for that command."""
    if home:
        os.environ["CARPOOL_HOME"] = str(home)


def open_home(home: Path) -> PartyHome:
    """Return the home of any role at `home`; raise CarpoolError if it is not one."""
    from carpool_core.identity.home import PartyHome

    return PartyHome(home)


def open_site(home: Path) -> SiteHome:
    """Return the site home at `home`; raise CarpoolError if it is not one."""
    from carpool_datasite.home import SiteHome

    return SiteHome(home)


def open_orchestrator(home: Path) -> OrchestratorHome:
    """Return the orchestrator home at `home`; raise CarpoolError if it is not one."""
    from carpool_orchestrator.home import OrchestratorHome

    return OrchestratorHome(home)

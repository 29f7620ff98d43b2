"""`carpool site token`: read-only tokens for the API of `site serve --api`."""

from typing import Annotated

import typer

from carpool_cli.command_group import CommandGroup
from carpool_cli.options import DEFAULT_HOME, HomeOption, JsonOption, open_site, set_default_home
from carpool_cli.output import print_json, print_result, print_status_line, print_table
from carpool_core.common.text import format_timestamp

app = CommandGroup()
_TOKEN_HELP = "Let other systems read forecasts and metrics from `site serve --api`."
token_app = CommandGroup(_TOKEN_HELP, "carpool site token add dashboard", callback=set_default_home)
app.add_typer(token_app, name="token")

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The token's name, which the audit log shows.")]


@token_app.add_command("add", example="carpool site token add dashboard")
def add_token(name: NameArgument, as_json: JsonOption = False, home: HomeOption = DEFAULT_HOME) -> None:
    """Issue a read-only token. It is printed once."""
    from carpool_datasite.api.tokens import TokenStore

    secret = TokenStore(open_site(home)).add_token(name)
    if as_json:
        print_json({"name": name, "token": secret})
    else:
        print_result(secret)
    print_status_line("Keep this token, which is not shown again. Send it as `Authorization: Bearer TOKEN`.")


@token_app.add_command("list", example="carpool site token list --json")
def list_tokens(as_json: JsonOption = False, home: HomeOption = DEFAULT_HOME) -> None:
    """List the tokens' names."""
    from carpool_datasite.api.tokens import TokenStore

    tokens = TokenStore(open_site(home)).list_tokens()
    if as_json:
        print_json([token.model_dump(mode="json", exclude={"sha256"}) for token in tokens])
    elif tokens:
        print_table(["token", "created"], [(token.name, format_timestamp(token.created)) for token in tokens])
    else:
        print_status_line("There is no token. Run `carpool site token add NAME`.")


@token_app.add_command("remove", example="carpool site token remove dashboard")
def remove_token(name: NameArgument, home: HomeOption = DEFAULT_HOME) -> None:
    """Refuse a token from now on, also at a site that is serving."""
    from carpool_datasite.api.tokens import TokenStore

    TokenStore(open_site(home)).remove_token(name)
    print_result(f"Removed {name}")

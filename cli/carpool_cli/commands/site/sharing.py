"""`carpool site sharing`: the forecasts that a site shares and those that it holds."""

from carpool_cli.command_group import CommandGroup
from carpool_cli.options import DEFAULT_HOME, HomeOption, JsonOption, open_site
from carpool_cli.output import print_json, print_notes, print_result, print_table

app = CommandGroup()


@app.add_command("sharing", example="carpool site sharing --json")
def show_sharing(as_json: JsonOption = False, home: HomeOption = DEFAULT_HOME) -> None:
    """Show which partners get this site's forecasts, and whose forecasts it holds."""
    from carpool_datasite.sharing.lookup import format_age
    from carpool_datasite.sharing.status import get_sharing_status

    status = get_sharing_status(open_site(home))
    if as_json:
        print_json(status.model_dump(mode="json"))
        return
    if status.outgoing:
        rows = [(item.partner, item.dataset, item.sensors) for item in status.outgoing]
        print_table(["shared with", "dataset", "sensors"], rows, numeric_columns=["sensors"])
    else:
        print_result("No forecast is shared. To share some, edit [sharing] in the policy.")
    if status.incoming:
        rows = [(item.owner, format_age(item.age_seconds), item.sensors) for item in status.incoming]
        print_table(["received from", "age", "sensors"], rows, numeric_columns=["sensors"])
    else:
        print_result("No partner's forecast is stored.")
    print_notes(status.problems)

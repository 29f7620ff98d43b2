"""`carpool site privacy`: the privacy ledger."""

from dataclasses import asdict

from carpool_cli.command_group import CommandGroup
from carpool_cli.options import DEFAULT_HOME, HomeOption, JsonOption, open_site
from carpool_cli.output import print_json, print_result, print_status_line, print_table

app = CommandGroup()


@app.add_command("privacy", example="carpool site privacy --json")
def show_ledger(as_json: JsonOption = False, home: HomeOption = DEFAULT_HOME) -> None:
    """Show what each day's readings have spent of the privacy budget."""
    from carpool_core.privacy.parameters import encode_epsilon
    from carpool_datasite.privacy.spending import describe_small_fleets, list_ledger_periods

    site = open_site(home)
    parameters = site.read_policy().pseudonymized.privacy
    periods, notes = list_ledger_periods(site, parameters), describe_small_fleets(site, parameters)
    if as_json:
        records = [asdict(period) | {"epsilon": encode_epsilon(round(period.epsilon, 4))} for period in periods]
        print_json(parameters.model_dump(mode="json") | {"periods": records, "notes": notes})
        return
    if parameters.adds_noise:
        print_result(
            f"One release of a day costs epsilon {parameters.epsilon:g} at delta {parameters.delta:g}. "
            f"All releases of a day may cost {parameters.total_epsilon:g}."
        )
    else:
        print_result("The policy sets privacy.epsilon = inf: no noise is added, and no cap applies.")
    if not periods:
        print_status_line("No study has read this site's readings under the ledger, so nothing is spent.")
        return
    columns = ["dataset", "first day", "last day", "releases", "epsilon spent", "a new release"]
    rows = [
        (
            period.dataset,
            period.first_day,
            period.last_day,
            period.releases,
            f"{period.epsilon:.2f}",
            "allowed" if period.can_release else "over the cap",
        )
        for period in periods
    ]
    print_table(columns, rows, numeric_columns=["releases", "epsilon spent"])
    print_result(*notes)

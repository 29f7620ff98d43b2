"""The route that shows the privacy ledger."""

from fastapi import APIRouter, Response

from carpool_console.request_context import ContextDependency
from carpool_datasite.privacy.spending import describe_small_fleets, list_ledger_periods

router = APIRouter()


@router.get("/privacy")
def show_ledger(context: ContextDependency) -> Response:
    """Render what each period of each dataset has spent of the privacy budget."""
    site = context.site
    if not site.policy_path.exists():
        return context.render_page("privacy.html", parameters=None)
    parameters = site.read_policy().pseudonymized.privacy
    periods, notes = list_ledger_periods(site, parameters), describe_small_fleets(site, parameters)
    return context.render_page("privacy.html", parameters=parameters, periods=periods, notes=notes)

"""An API's HTML page. FastAPI's built-in page would load scripts from another host."""

from typing import Any

from markupsafe import Markup

from carpool_core.reporting.templates import render_template


def render_docs_page(package: str, openapi: dict[str, Any], **values: object) -> str:
    """Return a self-contained page with the description of `openapi`, then the `api_docs.html` of `package`."""
    content = Markup(render_template(package, "api_docs.html", api=openapi, **values))
    return render_template("carpool_datasite.http_server", "api_page.html", api=openapi, content=content)

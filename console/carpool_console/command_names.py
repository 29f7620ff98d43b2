"""Rewrites messages that name a command, where a page of the console does the same job."""

import re

_PAGES_BY_COMMAND = {
    "card": "Partners",
    "trust": "Partners",
    "untrust": "Partners",
    "join": "Partners",
    "data check": "Data",
    "site add-data": "Data",
    "site datasets": "Data",
    "site device list": "Data",
    "site device remove": "Data",
    "site erase": "Data",
    "site sensors": "Forecast",
    "site forecast": "Forecast",
    "site requests": "Inbox",
    "site review": "Inbox",
    "site approve": "Inbox",
    "site deny": "Inbox",
    "site results": "Studies",
    "site revoke": "Studies",
    "site models": "Models",
    "site promote": "Models",
    "site rollback": "Models",
    "site policy": "Policy",
    "site privacy": "Privacy",
    "audit export": "Audit",
    "audit log": "Audit",
    "audit verify": "Audit",
}
# Options in the notes and errors of a forecast.
_PHRASES = {
    "with --as-of latest": "by forecasting from the latest reading",
    ", or give an earlier --as-of": "",
    "Use --dataset for": "Choose another model for",
}
_COMMAND_PATTERN = re.compile(
    rf"(?P<verb>\b[Rr]un )?`(?:carpool )?(?P<command>{'|'.join(_PAGES_BY_COMMAND)})(?: [^`]*)?`"
)


def replace_commands(message: str) -> str:
    """Return `message` with each such command replaced by the name of its page."""

    def format_page(match: re.Match[str]) -> str:
        verb = {"Run ": "Use ", "run ": "use "}.get(match["verb"], "")
        starts_sentence = not verb and (match.start() == 0 or message.endswith(". ", 0, match.start()))
        return f"{verb}{'The' if starts_sentence else 'the'} {_PAGES_BY_COMMAND[match['command']]} page"

    for phrase, replacement in _PHRASES.items():
        message = message.replace(phrase, replacement)
    return _COMMAND_PATTERN.sub(format_page, message)

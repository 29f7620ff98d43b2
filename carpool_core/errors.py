"""User-facing exceptions."""


class CarpoolError(Exception):
    """An error that the user can act on: `cause` says what failed and `remedy` what to do."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}."


class AuditLogWriteError(CarpoolError):
    """The audit log cannot be appended to. Fatal, because no action may take effect unlogged."""

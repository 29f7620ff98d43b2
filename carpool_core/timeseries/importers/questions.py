"""The error for input that an option can resolve, with the question as data."""

from carpool_core.errors import CarpoolError


class ReadQuestionError(CarpoolError):
    """The input is ambiguous, and one of the ReadOptions fields in `choices` resolves it.

    `choices` maps each such field to its candidate values, which are empty for free text. `first_rows` holds the
    top of the table, starting with its header if `has_header`; it is empty if the question concerns no single table.
    """

    def __init__(self, cause: str, remedy: str, **choices: list[str]) -> None:
        super().__init__(cause, remedy)
        self.choices = choices
        self.first_rows: list[list[str]] = []
        self.has_header = True

"""The one kind of failure that the command reports."""


class CommandError(Exception):
    """Ends the command with a line on stderr for each argument."""

    def __init__(self, *lines: str, status: int = 2) -> None:
        super().__init__(*lines)
        self.status = status

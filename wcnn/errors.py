"""The exception type for errors that a user can fix."""

import re

# `scheme://user:password@`, also with the one slash that pathlib leaves of it, up to the last `@`.
_URL_PASSWORD = re.compile(r"(\w[\w+.-]+:[/\\]+[^\s:/\\]*:)\S*@")


class WcnnError(Exception):
    """A mistake in a path, config or file. The message names the cause and the remedy.

    Args:
        message: The password of a URL in it, as when a URL was given for a path, is replaced by `***`.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(_URL_PASSWORD.sub(r"\1***@", message))

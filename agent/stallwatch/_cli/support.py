"""What subcommands share. Those of the server take nothing else from the agent but the core."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TypeVar

from stallwatch import _data_folder as data_folder
from stallwatch import _local_server as local_server
from stallwatch._settings import Settings as JobSettings

__all__ = ["CommandError", "JobSettings", "data_folder", "flag_type", "local_server"]

T = TypeVar("T")


class CommandError(Exception):
    """Ends a subcommand with one line, and no traceback."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def flag_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Let argparse show a parser's own explanation."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked

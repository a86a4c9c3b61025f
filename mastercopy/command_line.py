"""The argument parser of every program and command. It imports no library, so `--help` is quick."""

import argparse
from typing import NoReturn

from mastercopy.errors import MastercopyError


class Parser(argparse.ArgumentParser):
    """An argument parser that raises a one-line `MastercopyError`, where argparse prints its usage and exits."""

    def error(self, message: str) -> NoReturn:
        raise MastercopyError(f"{message.removeprefix('argument ')}. See `{self.prog} --help`.")

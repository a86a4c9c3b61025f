"""`mastercopy scripts`: list the shell scripts that come with the package, or run one."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mastercopy.errors import MastercopyError, did_you_mean, printable
from mastercopy.trainer import ROOT


def main(argv: Sequence[str]) -> None:
    scripts = {path.stem: path for path in sorted(ROOT.glob("scripts/*.sh")) if path.stem != "common"}
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: mastercopy scripts NAME [--help] [FILE...] [flags]\n")
        print(*(f"  {name}" for name in scripts), sep="\n")
        print(f"\nThey are in {printable(ROOT / 'scripts')}, and their files in {printable(ROOT / 'config_tasks')}.")
        return
    name = Path(argv[0]).name.removesuffix(".sh")
    if name not in scripts:
        raise MastercopyError(f"{argv[0]} is not one of {', '.join(scripts)}.{did_you_mean(name, scripts)}")
    os.execvpe("bash", ["bash", str(scripts[name]), *argv[1:]], {"PYTHON": sys.executable, **os.environ})

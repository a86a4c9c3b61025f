"""The `mastercopy` command."""

import importlib
import sys
from pathlib import Path


def main() -> None:
    # The trainer's generic names (utils, model) are importable only in a process that runs a command.
    package = Path(__file__).resolve().parent
    installed = package / "trainer"
    sys.path.insert(0, str(installed if installed.is_dir() else package.parent))
    importlib.import_module("commands").main(sys.argv[1:])


if __name__ == "__main__":
    main()

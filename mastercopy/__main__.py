"""The `mastercopy` command."""

import importlib
import sys

from mastercopy import trainer


def main() -> None:
    if trainer.IS_CHECKOUT:  # as its own programs do, which is quicker than qualifying each file
        sys.path.insert(0, str(trainer.ROOT))
    importlib.import_module("commands" if trainer.IS_CHECKOUT else "mastercopy.trainer.commands").main(sys.argv[1:])


if __name__ == "__main__":
    main()

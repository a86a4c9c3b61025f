"""The `mastercopy` command."""

import importlib
import sys

from mastercopy import trainer


def main() -> None:
    if trainer.IS_CHECKOUT:  # import from the repository's root, which is faster than rewriting imports
        sys.path.insert(0, str(trainer.ROOT))
    importlib.import_module("commands" if trainer.IS_CHECKOUT else "mastercopy.trainer.commands").main(sys.argv[1:])


if __name__ == "__main__":
    main()

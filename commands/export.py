"""`mastercopy export`: write a checkpoint's weights in another format."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from commands.destination import check_destination, whole_or_absent


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("mastercopy export", description=__doc__)
    parser.add_argument("source", metavar="SRC", help="a run folder (its best, else its newest) or a tag folder")
    parser.add_argument("destination", metavar="DST", type=Path, help="a new folder")
    parser.add_argument("--format", required=True, choices=("glm",), help="glm: the 2021 GLM codebase's")
    parser.add_argument("--model-parallel-size", type=int, default=1, metavar="N", help="files to split a glm into (1)")
    options = parser.parse_args(argv)
    check_destination(options.destination, options.source)

    from mastercopy.exports.glm2021 import write_glm2021
    from training.origin import open_source

    source = open_source(options.source, prefer_best=True)
    with whole_or_absent(options.destination) as folder:
        write_glm2021(source, folder, options.model_parallel_size)
    print(f"Wrote the weights of {source.location} to {options.destination}")

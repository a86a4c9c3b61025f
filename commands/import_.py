"""`mastercopy import`: convert a 2021 GLM checkpoint, recovering its fp32 masters where it has them."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from commands.destination import check_destination


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "mastercopy import",
        description=__doc__,
        epilog="A 2021 checkpoint records neither --num-attention-heads nor the tokenizer: add the model's flags.",
        allow_abbrev=False,
    )
    parser.add_argument("source", metavar="SRC", help="its run folder or tag folder")
    parser.add_argument("destination", metavar="DST", type=Path, help="a new folder")
    options, model_flags = parser.parse_known_args(argv)
    check_destination(options.destination, options.source)

    from dataclasses import asdict

    from arguments import parse
    from mastercopy.saving import Save
    from training.blueprint import settle
    from training.origin import Origin, open_source

    args, source = parse("", model_flags), open_source(options.source)
    names_tokenizer = bool(args.explicit & {"tokenizer_type", "tokenizer_model_type", "tokenizer_path"})
    blueprint = settle(args, Origin(loaded=source, continues=True), needs_tokenizer=names_tokenizer)
    head = source.tensors.get("multichoice_head.bias")
    record = source.record | {"model": asdict(blueprint.with_head(head.shape[0] if head else None).config)}
    if blueprint.tokenizer:
        record["tokenizer"] = blueprint.tokenizer.record()
    Save(
        options.destination.resolve(), source, record, blueprint.tokenizer.files() if blueprint.tokenizer else {}
    ).now()
    values = f"{len(source.widened)} of them only widened from half precision" if source.widened else "all true fp32"
    print(
        f"Wrote {options.destination}: {len(source.tensors)} tensors, {values}, {'with' if source.moments else 'without'} optimizer state."
    )

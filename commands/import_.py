"""`mastercopy import`: convert a DeepSpeed, FSDP, Trainer or 2021 GLM checkpoint, with its fp32 masters."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from commands.reporting import RUN_OR_TAG_HELP, checked_destination, reporting, tool_parser
from mastercopy.errors import MastercopyError, some_of

if TYPE_CHECKING:
    from mastercopy.checkpoint.source import Source

_TOKENIZER_FLAGS = {"tokenizer_type", "tokenizer_model_type", "tokenizer_path"}


def main(argv: Sequence[str]) -> None:
    epilog = "A 2021 GLM checkpoint records neither --num-attention-heads nor its tokenizer: add the model's flags."
    parser = tool_parser("import", __doc__, epilog)
    parser.add_argument("source", metavar="SRC", help=RUN_OR_TAG_HELP)
    parser.add_argument("destination", metavar="DST", help="a new folder or URL")
    parser.add_argument("--base", metavar="MODEL", help="the original model, from which frozen weights are restored")
    options, model_flags = parser.parse_known_args(argv)

    from mastercopy.checkpoint.saving import save_to
    from mastercopy.formats.imports.adapter import with_peft_file
    from mastercopy.formats.imports.huggingface import CONFIG_FILES
    from mastercopy.formats.imports.opening import downloaded_unless_ours, open_any
    from mastercopy.formats.imports.originals import WithOriginals
    from mastercopy.formats.imports.trainer import TrainerCheckpoint
    from mastercopy.formats.trainer_folder import is_ours, stock_optimizer_files
    from mastercopy.tools.examine import refuse_placeholders

    with reporting(options.json) as report:
        options.destination = checked_destination(options.destination, options.source)
        options.source = downloaded_unless_ours(options.source, prefer_best=True)
        if is_ours(Path(options.source)) and Path(options.source, "trainer_state.json").is_file():
            source: Source = TrainerCheckpoint(Path(options.source))
        else:
            source = open_any(options.source, prefer_best=True, prefer_masters=True)
        source = with_peft_file(source)
        refuse_placeholders(source)
        files = {name: data for name in CONFIG_FILES if (data := source.attachment(name))}
        if "model" in source.record:
            record, files = _described(source, model_flags)
        elif model_flags:
            raise MastercopyError(f"{model_flags[0]} is not a flag for a {source.kind}.")
        else:
            record = source.record
        unread = {"unread_state": source.unread_state, "unread_other": source.unread_other}
        if not (source.has_optimizer or source.unread_state):
            unread["unread_state"] = list(stock_optimizer_files(Path(options.source)).values())
        record = record | {key: names for key, names in unread.items() if names}
        if options.base:
            source = WithOriginals(source, open_any(options.base))
        save_to(options.destination, source, record, files)
        counts = {
            "tensors": len(source.tensors),
            "widened": sorted(source.widened),
            "has_optimizer": source.has_optimizer,
            "unread_state": unread["unread_state"] + unread["unread_other"],
        }
        report.result = {"source": source.location, "kind": source.kind, "path": str(options.destination), **counts}
        optimizer = "with" if source.has_optimizer else "without"
        report.lines = [f"Wrote {source.location} to {options.destination}, {optimizer} optimizer state."]
        if source.widened:
            advice = " --base restores frozen weights." if source.widened & source.frozen and not options.base else ""
            report.lines.append(f"Only half-precision values exist for {some_of(sorted(source.widened), 3)}.{advice}")
        if names := unread["unread_state"]:
            report.lines.append(f"Not imported, so a run cannot continue exactly: {some_of(names)}.")
        if names := unread["unread_other"]:
            report.lines.append(f"Not imported, as neither the model's nor its optimizer's: {some_of(names)}.")
        if "left_out" in record:
            report.lines.append("The frozen base model is not in the source, and so not in the import.")


def _described(source: "Source", model_flags: Sequence[str]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Complete a GPT-2's or GLM's record from the flags, and return it with the tokenizer's files."""
    from arguments import flag_name, parse, report_no_effect
    from model.export.folder import head_size
    from model.spec import resolve_model_spec

    args = parse("", model_flags)
    names_tokenizer = bool(args.explicit & _TOKENIZER_FLAGS)
    read = {"num_layers", "hidden_size", "num_attention_heads", "max_position_embeddings", "block_lm"}
    if names_tokenizer:
        read |= {*_TOKENIZER_FLAGS, "task_mask", "fix_command_token", "block_mask_prob", "make_vocab_size_divisible_by"}
    report_no_effect([flag_name(name) for name in sorted(args.explicit - read)], "here, or without --tokenizer-type")
    spec = resolve_model_spec(args, [source], continued=source, needs_tokenizer=names_tokenizer)
    record = source.record | {"model": spec.with_head(head_size(source) or None).config.record()}
    if not spec.optional_tokenizer:
        return record, {}
    return record | {"tokenizer": spec.tokenizer.record()}, spec.tokenizer.files()

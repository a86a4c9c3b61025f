"""`mastercopy export`: write a checkpoint's weights in another format."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from commands.reporting import RUN_OR_TAG_HELP, checked_destination, reporting, tool_parser
from mastercopy.errors import MastercopyError, did_you_mean
from mastercopy.runtime.messages import quiet

if TYPE_CHECKING:
    from mastercopy.checkpoint.source import Source
    from tasks.task import Task


def main(argv: Sequence[str]) -> None:
    epilog = "If a checkpoint records no task, --format hf takes that of `mastercopy predict`'s flags, such as --task."
    parser = tool_parser("export", __doc__, epilog)
    add = parser.add_argument
    add("source", metavar="SRC", help=RUN_OR_TAG_HELP)
    add("destination", metavar="DST", help="a new folder or URL")
    add("--format", required=True, choices=("hf", "safetensors", "glm"), help="Transformers, plain files, or 2021 GLM")
    add("--dtype", default="fp32", choices=("fp32", "fp16", "bf16"), help="precision of the values (fp32)")
    adapter = "with --format hf: write LoRA's adapters for PEFT, and do not merge them"
    add("--adapter", action="store_true", help=adapter)
    add("--trainable-only", action="store_true", help="leave out frozen parameters and buffers")
    add("--model-parallel-size", type=int, default=1, metavar="N", help="files to split --format glm into (1)")
    options, task_flags = parser.parse_known_args(argv)

    from mastercopy.checkpoint.source import View
    from mastercopy.formats.exports.glm2021 import write_glm2021
    from mastercopy.formats.exports.huggingface import write_with_own_config
    from mastercopy.formats.exports.tensors import DTYPES, Rounded, write_safetensors
    from mastercopy.formats.imports.adapter import with_peft_file
    from mastercopy.formats.imports.opening import open_any
    from mastercopy.runtime import ranks
    from mastercopy.storage.new_folder import new_folder
    from mastercopy.tools.examine import refuse_placeholders
    from model.tuning import lora
    from tasks.export.huggingface import export_model
    from utils import opened_or_mended

    with reporting(options.json) as report:
        options.destination = checked_destination(options.destination, options.source)
        if options.model_parallel_size != 1 and options.format != "glm":
            raise MastercopyError("--model-parallel-size goes with --format glm only.")
        if options.adapter and options.format != "hf":
            raise MastercopyError("--adapter goes with --format hf only.")
        open_it = partial(open_any, options.source, prefer_best=True, prefer_masters=True, needs_optimizer=False)
        source = with_peft_file(opened_or_mended(open_it, options.source, prefer_best=True))
        is_our_model = options.format == "hf" and "model" in source.record
        if task_flags and not is_our_model:
            raise _not_a_flag(task_flags[0])
        dtype = DTYPES[options.dtype]
        refuse_placeholders(source)
        # An adapter's export already leaves out the frozen tensors that PEFT does not need.
        is_peft_model = options.format == "hf" and bool(source.attachment("adapter_config.json"))
        if options.trainable_only and not (is_peft_model or options.adapter):
            if options.format != "safetensors":
                raise MastercopyError("--trainable-only needs --format safetensors: the others hold whole models.")
            if not source.frozen:
                ranks.log(f"Notice: {source.location} records no parameter as frozen.")
            source = View(source, source.tensors.keys() - source.frozen - source.buffers)
        # LoRA's adapters are merged in fp32, before the weights are rounded.
        rounded = Rounded(source if options.format == "safetensors" else lora.merged(source), dtype)
        with new_folder(options.destination) as folder:
            if options.format == "glm":
                write_glm2021(rounded, folder, options.model_parallel_size)
            elif options.format == "safetensors":
                write_safetensors(rounded, folder, dtype)
            elif is_our_model:
                export_model(source, _task(source, task_flags), folder, options.destination, dtype, options.adapter)
            elif options.adapter and not is_peft_model:
                raise MastercopyError(f"{source.location} was not trained with --lora-rank. Leave --adapter out.")
            else:
                write_with_own_config(rounded, folder, dtype)
        report.result = {"source": source.location, "path": str(options.destination)}
        report.result |= {"format": options.format, "dtype": options.dtype}
        report.lines = [f"Wrote the weights of {source.location} to {options.destination}, in {options.dtype}."]


def _task(source: "Source", flags: list[str]) -> "Task | None":
    """Return the task that the checkpoint records or the flags give. A pretrained model has none."""
    from arguments import PREDICT, flag_name, report_unused_flags
    from arguments.parser import flag_parser, read_flags, settings_of
    from tasks.recorded import TASK_FLAGS, recorded_task, was_finetuned

    known = list(map(flag_name, TASK_FLAGS))
    for word in flags[:1] + [word for word in flags if word.startswith("--")]:
        if word.partition("=")[0] not in known:
            raise _not_a_flag(word, known)
    given = read_flags(PREDICT, flag_parser(PREDICT), flags)
    if not (given or was_finetuned(source)):
        return None
    try:
        with quiet():  # the task's notices do not apply to an export
            task = recorded_task(source, settings_of(PREDICT, given))
    except MastercopyError as error:
        if given:
            raise
        raise MastercopyError(f"the export needs the checkpoint's task, which --task can give: {error}") from error
    report_unused_flags(PREDICT, task.args.explicit, task.spec.flag_values(task.args), task.own_flags)
    return task


def _not_a_flag(word: str, task_flags: Sequence[str] = ()) -> MastercopyError:
    hint = did_you_mean(word, ["--format", "--dtype", "--adapter", "--trainable-only", *task_flags], cutoff=0.85)
    return MastercopyError(f"{word} is not a flag of this export.{hint or ' See `mastercopy export --help`.'}")

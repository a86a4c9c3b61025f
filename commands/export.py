"""`mastercopy export`: write a checkpoint's weights in another format."""

from collections.abc import Sequence

from commands.reporting import checked_destination, reporting, tool_parser
from mastercopy.errors import MastercopyError, printable


def main(argv: Sequence[str]) -> None:
    parser = tool_parser("export", __doc__)
    add = parser.add_argument
    add("source", metavar="SRC", help="a run folder (its best, else its newest) or a tag folder")
    add("destination", metavar="DST", help="a new folder")
    add("--format", required=True, choices=("hf", "safetensors", "glm"), help="Transformers, plain files, or 2021 GLM")
    add("--dtype", default="fp32", choices=("fp32", "fp16", "bf16"), help="precision of the values (fp32)")
    add(
        "--adapter", action="store_true", help="with --format hf: write LoRA's adapters for PEFT, and do not merge them"
    )
    add("--trainable-only", action="store_true", help="leave out frozen parameters and buffers")
    add("--model-parallel-size", type=int, default=1, metavar="N", help="files to split --format glm into (1)")
    options = parser.parse_args(argv)

    from mastercopy.examine import refuse_placeholders
    from mastercopy.exports.glm2021 import write_glm2021
    from mastercopy.exports.huggingface import write_with_own_config
    from mastercopy.exports.tensors import DTYPES, Rounded, write_safetensors
    from mastercopy.publishing import whole_or_absent
    from mastercopy.sources.adapter import with_peft_file
    from mastercopy.sources.base import View
    from mastercopy.sources.opening import open_any
    from model import lora
    from model.peft_export import write_adapter
    from model.registry import family_of

    with reporting(options.json) as report:
        options.destination = checked_destination(options.destination, options.source)
        if options.model_parallel_size != 1 and options.format != "glm":
            raise MastercopyError("--model-parallel-size goes with --format glm only.")
        if options.adapter and options.format != "hf":
            raise MastercopyError("--adapter goes with --format hf only.")
        source = with_peft_file(open_any(options.source, prefer_best=True, prefer_masters=True))
        dtype = DTYPES[options.dtype]
        refuse_placeholders(source)
        # An adapter leaves out the frozen base in any case, but for the tensors that PEFT needs.
        is_peft_model = options.format == "hf" and bool(source.attachment("adapter_config.json"))
        if options.trainable_only and not (is_peft_model or options.adapter):
            if options.format != "safetensors":
                raise MastercopyError("--trainable-only needs --format safetensors: the others hold whole models.")
            if not source.frozen:
                print(f"Notice: {printable(source.location)} records no parameter as frozen.")
            source = View(source, source.tensors.keys() - source.frozen - source.buffers)
        # Merging comes first, so that it is done in fp32.
        rounded = Rounded(source if options.format == "safetensors" else lora.merged(source), dtype)
        with whole_or_absent(options.destination) as folder:
            if options.format == "glm":
                write_glm2021(rounded, folder, options.model_parallel_size)
            elif options.format == "safetensors":
                write_safetensors(rounded, folder, dtype)
            elif options.adapter and not is_peft_model:
                write_adapter(source, folder, options.destination, dtype)
            elif "model" in source.record:
                family = family_of(source.record["model"])
                family.check_exportable(source)
                family.write_huggingface(rounded, folder, dtype)
            else:
                write_with_own_config(rounded, folder, dtype)
        report.result = {"source": source.location, "path": str(options.destination)}
        report.result |= {"format": options.format, "dtype": options.dtype}
        report.lines = [f"Wrote the weights of {source.location} to {options.destination}, in {options.dtype}."]

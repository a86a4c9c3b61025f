"""Continue texts or fill their masks: from --prompt, from --input-file, or a line at a time from standard input."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any

import mpu
from arguments import GENERATE, Settings, parse, report_unused_flags
from data_utils.readers.files import lines_in_place
from data_utils.readers.records import holds_rows, read_texts
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from model.spec import ModelSpec, resolve_model_spec
from tasks.evaluation import map_batches
from tasks.generation.decoder import Decoder, Request, strategy_of
from tasks.generation.prompts import completed, request_for
from training.process import init_distributed, run_as_program
from training.resume import start_from_flags
from utils import print_rank_0

Prompts = list[tuple[str, Request | None]]  # a blank line has no request


def main(argv: Sequence[str] | None = None) -> None:
    with run_as_program():
        with redirect_stdout(sys.stderr):  # keep standard output for the generated texts
            args = parse(GENERATE, argv)
            init_distributed(args)
            start = start_from_flags(args)
            spec = resolve_model_spec(args, start.sources, start.checkpoint)
            spec.require_language_model("generation")
            report_unused_flags(GENERATE, args.explicit, spec.flag_values(args))
            with ranks.all_or_fail():
                given = _given_prompts(args, spec)
            model = start.model_for_inference(spec)
            decoder = Decoder(model, spec.framing, args, strategy_of(args))
        size = args.batch_size * mpu.get_data_parallel_world_size()
        batches = [given[first : first + size] for first in range(0, len(given), size)]
        for prompts in batches or _typed_prompts(args, spec):
            requests = [request for _, request in prompts if request]
            outputs = iter(map_batches(model, requests, args.batch_size, decoder.generate) if requests else ())
            for prompt, request in prompts:
                result: dict[str, Any] = {"prompt": "", "text": "", "fills": [], "truncated": False}
                if request:
                    tokens = next(outputs)
                    result = completed(prompt, tokens, spec.framing) | {"truncated": request.cuts(tokens)}
                print_rank_0(json.dumps(result, ensure_ascii=False) if args.input_file else result["text"])
                if request and result["truncated"] and not args.input_file and request.limit != args.tgt_seq_length:
                    with redirect_stdout(sys.stderr):
                        ranks.log(f"Notice: the text had not ended after {request.limit} tokens, and is cut there.")


def _given_prompts(args: Settings, spec: ModelSpec) -> Prompts:
    if not args.input_file:
        return [] if args.prompt is None else [(args.prompt, request_for(args.prompt, 0, "--prompt", args, spec))]
    path = Path(args.input_file)
    has_rows = holds_rows(path, args.data_encoding)
    lines = ((f"{path}, line {number}", line) for number, line in lines_in_place(path, args.data_encoding))
    texts = list(read_texts(path, "prompt", args.data_encoding) if has_rows else lines)
    if not texts:
        raise MastercopyError(f"{path} holds no prompt. Put one on each line.")
    numbers = count()
    return [
        (text, request_for(text, next(numbers), where, args, spec) if text or has_rows else None)
        for where, text in texts
    ]


def _typed_prompts(args: Settings, spec: ModelSpec) -> Iterator[Prompts]:
    at_terminal = ranks.run_on_rank_0(sys.stdin.isatty)

    def read() -> str:
        if at_terminal:
            print("Prompt ('stop' ends): ", end="", file=sys.stderr, flush=True)
        return sys.stdin.buffer.readline().decode(errors="surrogateescape")

    for number in count():
        line = ranks.run_on_rank_0(read)
        if not line or line.strip() == "stop":
            return
        prompt = line.rstrip("\r\n")
        try:
            yield [(prompt, request_for(prompt, number, f"line {number + 1}", args, spec))]
        except MastercopyError as error:
            if not at_terminal:
                raise
            ranks.warn(str(error))


if __name__ == "__main__":
    main()

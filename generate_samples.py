"""Continue texts, fill their masks, or chat: from --prompt, from --input-file, or line by line from standard input."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from torch import nn

import mpu
from arguments import GENERATE, Settings, parse, report_unused_flags
from data_utils.readers.files import lines_in_place
from data_utils.readers.records import holds_rows, read_texts
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from model.spec import ModelSpec, resolve_model_spec
from tasks.chat.replying import Dialogue
from tasks.evaluation import map_batches
from tasks.generation.decoder import Decoder, Request, strategy_of
from tasks.generation.prompts import completed, request_for
from tasks.recorded import with_recorded_chat
from training.process import init_distributed, run_as_program
from training.resume import start_from_flags
from utils import print_rank_0

Prompts = list[tuple[str, Request | None]]  # a blank line has no request
MakeRequest = Callable[[str, int, str], Request]  # takes a prompt, its number, and its place for errors


def main(argv: Sequence[str] | None = None) -> None:
    with run_as_program():
        with redirect_stdout(sys.stderr):  # keep standard output for the generated texts
            args = parse(GENERATE, argv)
            init_distributed(args)
            start = start_from_flags(args)
            args = with_recorded_chat(args, start.sources)
            spec = resolve_model_spec(args, start.sources, start.checkpoint)
            spec.require_language_model("generation")
            report_unused_flags(GENERATE, args.explicit, spec.flag_values(args))
            with ranks.all_or_fail():
                dialogue = Dialogue(args, spec) if args.chat else None
                make_request = dialogue.request if dialogue else partial(request_for, args=args, spec=spec)
                given = _given_prompts(args, make_request)
            model = start.model_for_inference(spec)
        size = args.batch_size * mpu.get_data_parallel_world_size()
        batches = [given[first : first + size] for first in range(0, len(given), size)]
        for prompts in batches or _typed_prompts(args, make_request):
            if args.input_file:
                for result in _results(model, prompts, args, spec):
                    print_rank_0(json.dumps(result, ensure_ascii=False))
            else:
                _answer(model, prompts, dialogue, args, spec)


def _results(model: nn.Module, prompts: Prompts, args: Settings, spec: ModelSpec) -> Iterator[dict[str, Any]]:
    decoder = Decoder(model, spec.framing, args, strategy_of(args))
    requests = [request for _, request in prompts if request]
    outputs = iter(map_batches(model, requests, args.batch_size, decoder.generate) if requests else ())
    for prompt, request in prompts:
        if request is None:
            yield {"prompt": "", "text": "", "fills": [], "truncated": False}
            continue
        spans = next(outputs)
        if args.chat:
            reply = spec.tokenizer.decode(spans[0]).strip()
            texts = {"prompt": prompt, "text": reply, "fills": [reply]}
        else:
            texts = completed(prompt, spans, spec.framing)
        yield texts | {"truncated": request.cuts(spans)}


def _answer(model: nn.Module, prompts: Prompts, dialogue: Dialogue | None, args: Settings, spec: ModelSpec) -> None:
    """Print the text for a single prompt, and any notice on standard error."""
    ((prompt, request),) = prompts
    assert request is not None
    if dialogue:
        is_cut = dialogue.reply(model, prompt, request)
    else:
        (result,) = _results(model, prompts, args, spec)
        print_rank_0(result["text"])
        is_cut = result["truncated"]
    with redirect_stdout(sys.stderr):
        if request.is_shortened:
            ranks.log("Notice: the conversation is too long for the model, which did not read its oldest turns.")
        if is_cut and request.limit != args.tgt_seq_length:
            ranks.log(f"Notice: the text had not ended after {request.limit} tokens, and is cut there.")


def _given_prompts(args: Settings, make_request: MakeRequest) -> Prompts:
    if not args.input_file:
        return [] if args.prompt is None else [(args.prompt, make_request(args.prompt, 0, "--prompt"))]
    path = Path(args.input_file)
    has_rows = holds_rows(path, args.data_encoding)
    lines = ((f"{path}, line {number}", line) for number, line in lines_in_place(path, args.data_encoding))
    texts = list(read_texts(path, "prompt", args.data_encoding) if has_rows else lines)
    if not texts:
        raise MastercopyError(f"{path} holds no prompt. Put one on each line.")
    numbers = count()
    return [(text, make_request(text, next(numbers), where) if text or has_rows else None) for where, text in texts]


def _typed_prompts(args: Settings, make_request: MakeRequest) -> Iterator[Prompts]:
    at_terminal = ranks.run_on_rank_0(sys.stdin.isatty)

    def read() -> str:
        if at_terminal:
            print(f"{'You' if args.chat else 'Prompt'} ('stop' ends): ", end="", file=sys.stderr, flush=True)
        return sys.stdin.buffer.readline().decode(errors="surrogateescape")

    for number in count():
        line = ranks.run_on_rank_0(read)
        if not line or line.strip() == "stop":
            return
        prompt = line.rstrip("\r\n")
        if args.chat and not prompt.strip():
            continue
        try:
            yield [(prompt, make_request(prompt, number, f"line {number + 1}"))]
        except MastercopyError as error:
            if not at_terminal:
                raise
            ranks.warn(str(error))


if __name__ == "__main__":
    main()

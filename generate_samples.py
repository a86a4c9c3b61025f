"""Continue texts or fill their masks: from --prompt, from --input-file, or a line at a time from standard input."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path

from torch import nn

import mpu
from arguments import GENERATE, Settings, parse
from arguments.parser import note_idle_flags
from data_utils.records import read_texts
from mastercopy import ranks
from mastercopy.errors import MastercopyError
from tasks.generation.decoder import Decoder, Request, strategy_of
from tasks.generation.prompts import completed, request_for
from tasks.generation.search import Strategy
from train_utils import get_model, load_pretrained
from training.blueprint import Blueprint, settle
from training.evaluation import map_batches
from training.origin import Origin, given_origin
from training.process import as_a_program, join_ranks

Prompts = list[tuple[str, Request]]


def main(argv: Sequence[str] | None = None) -> None:
    with as_a_program():
        with redirect_stdout(sys.stderr):  # standard output holds only the texts
            args = parse(GENERATE, argv)
            join_ranks(args)
            origin = given_origin(args)
            blueprint = settle(args, origin)
            args, tokenizer = blueprint.args, blueprint.needed_tokenizer
            note_idle_flags(args)
            with ranks.all_or_fail():
                given = _given(blueprint)
            model = _load(blueprint, origin)
            decoder = Decoder(model, tokenizer, args, _strategy(args))
        size = args.batch_size * mpu.get_data_parallel_world_size()
        for prompts in [given[start : start + size] for start in range(0, len(given), size)] or _typed(blueprint):
            written = map_batches(model, [request for _, request in prompts], args.batch_size, decoder.write)
            for (prompt, _), tokens in zip(prompts, written, strict=True):
                result = completed(prompt, tokens, tokenizer)
                ranks.log(json.dumps(result, ensure_ascii=False) if args.input_file else result["text"], keep="\n\t")


def _strategy(args: Settings) -> Strategy:
    asks_to_sample = bool(args.top_k or args.top_p or "temperature" in args.explicit)
    if asks_to_sample and args.select_topk:
        ranks.log("Notice: --select-topk turns off --top-k, --top-p and --temperature.")
    if args.length_penalty and args.num_beams == 1:
        ranks.log("Notice: --length-penalty has no effect without --num-beams.")
    return strategy_of(args, samples=asks_to_sample and not args.select_topk)


def _load(blueprint: Blueprint, origin: Origin) -> nn.Module:
    args: Settings = blueprint.args
    if args.pretrained_bert:
        raise MastercopyError("a BERT or RoBERTa cannot write text. Give a GPT-2 or GLM.")
    model = get_model(args, for_inference=blueprint)
    for source in filter(None, (origin.pretrained, origin.loaded)):
        load_pretrained(model, source, args)
    return model


def _given(blueprint: Blueprint) -> Prompts:
    args, texts = blueprint.args, []
    if args.input_file:
        texts = list(read_texts(Path(args.input_file), "prompt"))
        if not texts:
            raise MastercopyError(f"{args.input_file} holds no prompt. Put one on each line.")
    elif args.prompt is not None:
        texts = [("--prompt", args.prompt)]
    return [
        (text, request_for(text, n, where, args, blueprint.needed_tokenizer)) for n, (where, text) in enumerate(texts)
    ]


def _typed(blueprint: Blueprint) -> Iterator[Prompts]:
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
            yield [
                (prompt, request_for(prompt, number, f"line {number + 1}", blueprint.args, blueprint.needed_tokenizer))
            ]
        except MastercopyError as error:
            if not at_terminal:
                raise
            ranks.warn(str(error))


if __name__ == "__main__":
    main()

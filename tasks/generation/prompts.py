"""From a user's prompt to a request, and from the written tokens back to text."""

import re
from collections.abc import Sequence
from typing import Any

from arguments import Settings
from data_utils.files import is_encodable
from data_utils.tokenizer import Tokenizer
from data_utils.vocabularies import BERT
from mastercopy import ranks
from mastercopy.errors import MastercopyError
from tasks.generation.decoder import Request

MASK = re.compile(r"\[[gs]?MASK\]")


def request_for(prompt: str, number: int, where: str, args: Settings, tokenizer: Tokenizer) -> Request:
    if not is_encodable(prompt):
        raise MastercopyError(f"{where}: the prompt has bytes that are not UTF-8 text.")
    if not tokenizer.encode(prompt):
        raise MastercopyError(f"{where}: the prompt is empty. Give some text.")
    if args.block_lm:
        text = prompt if MASK.search(prompt) else f"{prompt}[gMASK]"
        text = text if args.task_mask else MASK.sub("[MASK]", text)
        closing = [] if text.rstrip().endswith("[gMASK]") else [tokenizer["eos"]]
        tokens = [tokenizer["ENC"], *tokenizer.encode(text), *closing]
        masks = mask_places(tokens, tokenizer)
    elif MASK.search(prompt):
        raise MastercopyError(f"{where}: a left-to-right model continues a text, and cannot fill a mask. Use a GLM.")
    else:
        tokens, masks = tokenizer.encode(prompt), []
    positions = args.max_position_embeddings
    if len(tokens) > positions:
        raise MastercopyError(
            f"{where}: the prompt has {len(tokens)} tokens, and the model {positions} positions. Shorten it."
        )
    limits = [positions if args.block_lm else positions - len(tokens) + 1, args.tgt_seq_length or positions]
    if "out_seq_length" in args.explicit or not args.tgt_seq_length:
        limits.append(args.out_seq_length - len(tokens))
    if min(limits) < 1:
        raise MastercopyError(
            f"{where}: the prompt's {len(tokens)} tokens fill --out-seq-length {args.out_seq_length}. Raise it."
        )
    if args.tgt_seq_length and limits[0] < args.tgt_seq_length:
        ranks.warn(f"{where}: the model's positions leave room for only {limits[0]} new tokens.")
    return Request(number, tokens, masks, min(limits), avoids_own_ngrams=not args.block_lm)


def mask_places(tokens: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    masks = {tokenizer[name] for name in ("MASK", "gMASK", "sMASK")}
    return [place for place, token in enumerate(tokens) if token in masks]


def completed(prompt: str, written: Sequence[Sequence[int]], tokenizer: Tokenizer) -> dict[str, Any]:
    """The prompt keeps its own spelling, which decoding its tokens would not."""
    fills = [tokenizer.decode(tokens) for tokens in written]
    parts = MASK.split(prompt) if MASK.search(prompt) else [prompt, ""]
    text = parts[0]
    for fill, after in zip(fills, parts[1:], strict=True):
        if tokenizer.spec.type == BERT:
            fill = fill[2:] if fill.startswith("##") else f" {fill}"
        text = (text.rstrip(" ") if fill.startswith(" ") and tokenizer.spec.block_lm else text) + fill + after
    return {"prompt": prompt, "text": text, "fills": fills}

"""Turning a user's prompt into a request, and the generated tokens back into text."""

import re
from collections.abc import Sequence
from typing import Any

from arguments import Settings
from data_utils.readers.files import SURROGATE
from data_utils.tokenizer import Tokenizer
from data_utils.vocabularies import BERT
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from model.spec import ModelSpec
from tasks.generation.decoder import USUAL_LIMIT, Request

MASK = re.compile(r"\[[gs]?MASK\]")


def request_for(prompt: str, number: int, where: str, args: Settings, spec: ModelSpec) -> Request:
    """Tokenise a prompt, and work out how many tokens may follow it. `where` names it in errors."""
    tokenizer = spec.tokenizer
    if SURROGATE.search(prompt):
        raise MastercopyError(f"{where}: the prompt has bytes that are not UTF-8 text.")
    if not tokenizer.encode(prompt):
        raise MastercopyError(f"{where}: the prompt is empty. Give some text.")
    if spec.config.block_lm:
        text = prompt if MASK.search(prompt) else f"{prompt}[gMASK]"
        text = text if tokenizer.spec.task_mask else MASK.sub("[MASK]", text)
        closing = [] if text.rstrip().endswith("[gMASK]") else [tokenizer["eos"]]
        tokens = [tokenizer["ENC"], *tokenizer.encode(text), *closing]
    elif MASK.search(prompt):
        raise MastercopyError(f"{where}: a left-to-right model continues a text, and cannot fill a mask. Use a GLM.")
    else:
        tokens = tokenizer.started(tokenizer.encode(prompt))
    positions = spec.config.max_position_embeddings
    if len(tokens) > positions:
        sizes = f"the prompt has {len(tokens)} tokens, and the model {positions} positions"
        raise MastercopyError(f"{where}: {sizes}. Shorten it.")
    limits = [positions if spec.config.block_lm else positions - len(tokens) + 1, args.tgt_seq_length or positions]
    if "out_seq_length" in args.explicit:
        limits.append(args.out_seq_length - len(tokens))
    elif not args.tgt_seq_length:
        limits.append(max(USUAL_LIMIT, args.min_tgt_length))
    if min(limits) < 1:
        limit = f"--out-seq-length {args.out_seq_length}"
        raise MastercopyError(f"{where}: the prompt's {len(tokens)} tokens fill {limit}. Raise it.")
    if args.tgt_seq_length and limits[0] < args.tgt_seq_length:
        ranks.warn(f"{where}: the model's positions leave room for only {limits[0]} new tokens.")
    masks = mask_indices(tokens, tokenizer) if spec.config.block_lm else []
    return Request(number, tokens, masks, min(limits), avoids_own_ngrams=not spec.config.block_lm)


def mask_indices(tokens: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """Return the indices of the mask tokens, of any kind."""
    masks = {tokenizer[name] for name in ("MASK", "gMASK", "sMASK")}
    return [index for index, token in enumerate(tokens) if token in masks]


def completed(prompt: str, spans: Sequence[Sequence[int]], tokenizer: Tokenizer) -> dict[str, Any]:
    """Put the generated spans into the prompt. It works on the prompt's own text, which decoding would respell."""
    fills = [tokenizer.decode(tokens) for tokens in spans]
    parts = MASK.split(prompt) if MASK.search(prompt) else [prompt, ""]
    text = parts[0]
    for fill, after in zip(fills, parts[1:], strict=True):
        if tokenizer.spec.type == BERT:
            fill = fill[2:] if fill.startswith("##") else f" {fill}"
        text = (text.rstrip(" ") if fill.startswith(" ") and tokenizer.spec.block_lm else text) + fill + after
    return {"prompt": prompt, "text": text, "fills": fills}

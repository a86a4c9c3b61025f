"""Turning a user's prompt into a request, and the generated tokens back into text."""

from collections.abc import Sequence
from typing import Any

from arguments import Settings
from data_utils.readers.files import SURROGATE
from data_utils.vocabularies import BERT
from mastercopy import MastercopyError
from mastercopy.runtime import ranks
from model.framing import MASK, Framing
from model.spec import ModelSpec
from tasks.generation.decoder import USUAL_LIMIT, Request


def request_for(prompt: str, number: int, where: str, args: Settings, spec: ModelSpec) -> Request:
    """Tokenise a prompt, and compute its limit on new tokens. `where` locates the prompt in error messages."""
    if SURROGATE.search(prompt):
        raise MastercopyError(f"{where}: the prompt has bytes that are not UTF-8 text.")
    if not spec.tokenizer.encode(prompt):
        raise MastercopyError(f"{where}: the prompt is empty. Give some text.")
    framed = spec.framing.user_prompt(prompt, where)
    tokens = framed.tokens
    positions = spec.config.max_position_embeddings
    if len(tokens) > positions:
        sizes = f"the prompt has {len(tokens)} tokens, and the model {positions} positions"
        raise MastercopyError(f"{where}: {sizes}. Shorten it.")
    limits = [spec.room_beside(len(tokens) - 1), args.tgt_seq_length or positions]  # last output needs no position
    if "out_seq_length" in args.explicit:
        limits.append(args.out_seq_length - len(tokens))
    elif not args.tgt_seq_length:
        limits.append(max(USUAL_LIMIT, args.min_tgt_length))
    if min(limits) < 1:
        limit = f"--out-seq-length {args.out_seq_length}"
        raise MastercopyError(f"{where}: the prompt's {len(tokens)} tokens fill {limit}. Raise it.")
    if args.tgt_seq_length and limits[0] < args.tgt_seq_length:
        ranks.warn(f"{where}: the model's positions leave room for only {limits[0]} new tokens.")
    return Request(number, framed, min(limits))


def completed(prompt: str, spans: Sequence[Sequence[int]], framing: Framing) -> dict[str, Any]:
    """Insert the decoded spans into the original prompt string, since decoding the prompt could alter its text."""
    fills = [framing.tokenizer.decode(tokens) for tokens in spans]
    parts = MASK.split(prompt) if MASK.search(prompt) else [prompt, ""]
    text = parts[0]
    for fill, after in zip(fills, parts[1:], strict=True):
        if framing.tokenizer.spec.type == BERT:
            fill = fill[2:] if fill.startswith("##") else f" {fill}"
        text = framing.joined(text, fill) + after
    return {"prompt": prompt, "text": text, "fills": fills}

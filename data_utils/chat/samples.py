"""Conversations as training samples: tokenised once into the cache, with the trained tokens marked."""

import codecs
import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from data_utils.batching import Ids, Sample, ids
from data_utils.chat.conversations import KEY_FIELDS, Conversation, conversation_of
from data_utils.chat.template import ChatTemplate
from data_utils.chat.turns import Turn, turn_at
from data_utils.corpus_cache import Parts, TokenCache, TokenisedFile
from data_utils.readers.records import read_rows
from data_utils.tokenizer import Tokenizer
from mastercopy import MastercopyError

_RULES_VERSION = 1  # raise it when a conversation would get other samples, so that no old cache entry is used
_TOKENS_AT_ONCE = 1 << 16
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 1000
# What may befall a conversation, apart from `ChatTemplate.left_out` and `Turn.left_out`.
READ, SHORTENED, TOO_LONG, NO_REPLY = "read", "shortened", "too long", "no reply"

Marked = list[int]  # a sample's ids, in which a trained token's is stored as ~id, which is negative


def encode(template: ChatTemplate, conversation: Conversation, limit: int) -> tuple[list[Marked], set[str]]:
    """Return a conversation's samples, of at most `limit` tokens each, and what befell it.

    Turns share a sample as long as each prompt is the last one's continuation, token for token.
    """
    template.check(conversation)
    samples: list[Marked] = []
    events = {READ, *template.left_out(conversation)}
    history = end = ""  # the text of the last sample and its last token, if the next turn may continue it
    for index in conversation.replies():
        turn = turn_at(template, conversation, index)
        continues = bool(history) and turn.prompt.startswith(history)
        # An added token is never joined with its neighbours, so the text before the last one can be left out.
        asked, reply, is_natural = _tokens(template, end + turn.prompt[len(history) :] if continues else None, turn)
        asked = asked[continues:]
        length = len(asked) + (len(samples[-1]) if continues else 0)
        history = end = ""
        if length + len(reply) > limit:
            events.add(SHORTENED)
            if length >= limit:
                break
            continue
        if not continues:
            samples.append([])
        samples[-1] += [*asked, *(~id for id in reply)]
        events.update(turn.left_out)
        if is_natural:
            history, end = turn.prompt + turn.reply + turn.end, turn.end
    return samples, events if samples else {READ, TOO_LONG if SHORTENED in events else NO_REPLY}


def _tokens(template: ChatTemplate, new_part: str | None, turn: Turn) -> tuple[list[int], list[int], bool]:
    """Return the ids of the prompt or its `new_part`, those of the reply, and whether the joined text has the same."""
    vocabulary = template.vocabulary
    prompt = new_part or turn.prompt
    end_id = vocabulary.id_of(turn.end)
    asked, whole = vocabulary.encode([prompt, prompt + turn.reply + turn.end])
    if whole[: len(asked)] == asked and whole[-1] == end_id:
        return asked, whole[len(asked) :], True
    # A token spans the border. At inference the prompt is tokenised alone, and the reply has to follow those ids.
    return asked, [*vocabulary.encode([turn.reply], continuing=True)[0], end_id], False


@dataclass(frozen=True)
class Samples:
    """The samples of some files, or a selection of them."""

    file: TokenisedFile
    keys: NDArray[np.uint64]  # of each of the file's samples, the hash of its conversation
    events: dict[str, tuple[int, str]]  # how many conversations each event befell, and where the first is
    chosen: Ids

    def __len__(self) -> int:
        return len(self.chosen)

    def length(self, index: int) -> int:
        start, stop = self.file.bounds(self.chosen[index])
        return stop - start

    def tokens(self, index: int) -> tuple[Ids, NDArray[np.bool_]]:
        """Return a sample's ids, and which of them are trained."""
        marked = ids(self.file.document(self.chosen[index]))
        return np.where(marked < 0, ~marked, marked), marked < 0

    def sample(self, index: int) -> Sample:
        tokens, is_trained = self.tokens(index)
        scored = np.flatnonzero(is_trained[1:])
        return replace(Sample.left_to_right(tokens), scored=scored, targets=tokens[scored + 1])

    def held_out(self) -> NDArray[np.bool_]:
        """Mark the samples of a twentieth of the distinct conversations: those with the lowest hashes.

        The choice depends on neither the rows' order nor the run's seed, so that runs can be compared.
        """
        distinct = np.unique(self.keys)
        count = min(_MOST_HELD_OUT, max(1, round(_HELD_OUT_SHARE * len(distinct))))
        return self.keys <= distinct[count - 1]

    def only(self, is_chosen: NDArray[np.bool_]) -> "Samples":
        return replace(self, chosen=np.flatnonzero(is_chosen))


class _Encoding:
    """One pass over some files, with what it notes beside the tokens."""

    def __init__(self) -> None:
        self.keys = array("Q")
        self.events: dict[str, tuple[int, str]] = {}

    def parts(self, conversations: Iterable[Conversation], template: ChatTemplate, limit: int) -> Parts:
        tokens: Marked = []
        ends: list[int] = []
        for conversation in conversations:
            samples, events = encode(template, conversation, limit)
            for event in sorted(events):
                count, first = self.events.get(event, (0, conversation.where))
                self.events[event] = count + 1, first
            self.keys.extend([conversation.key()] * len(samples))
            for sample in samples:
                tokens += sample
                ends.append(len(tokens))
            if len(tokens) >= _TOKENS_AT_ONCE:
                yield np.array(tokens, np.int32), ids(ends)
                tokens, ends = [], []
        yield np.array(tokens, np.int32), ids(ends)

    def notes(self) -> bytes:
        return json.dumps(self.events).encode() + b"\n" + self.keys.tobytes()


def read_conversations(paths: Sequence[Path], encoding: str) -> Iterator[Conversation]:
    return (conversation_of(row) for path in paths for row in read_rows(path, *KEY_FIELDS, encoding=encoding))


def cached_samples(
    paths: list[Path], tokenizer: Tokenizer, template: ChatTemplate, limit: int, encoding: str, cache: Path
) -> Samples:
    """Return the samples of the conversations in `paths`. They are tokenised only if the cache lacks them."""
    name = ", ".join(map(str, paths))
    vocabulary = template.vocabulary
    rendering = template.sources, vocabulary.special_tokens, vocabulary.end_ids
    settings = "chat", _RULES_VERSION, name, tokenizer.fingerprint, rendering, limit, codecs.lookup(encoding).name
    run = _Encoding()
    parts = run.parts(read_conversations(paths, encoding), template, limit)
    file = TokenCache(cache).tokens(name, paths, settings, parts, run.notes)
    border = file.notes.index(b"\n")
    events = json.loads(file.notes[:border])
    keys = np.frombuffer(file.notes, np.uint64, offset=border + 1)
    if len(keys):
        return Samples(file, keys, events, np.arange(len(keys)))
    if TOO_LONG in events:
        raise MastercopyError(f"no reply in {name} fits into {limit:,} tokens with its prompt. Raise --seq-length.")
    if NO_REPLY in events:
        fields = "an assistant's message, an output or a completion"
        raise MastercopyError(f"{name} has no reply to train on. Each row needs {fields}.")
    raise MastercopyError(f"{name} holds no conversation.")

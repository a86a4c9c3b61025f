"""Writing the assistant's next reply: for rows of a file, or turn by turn in a terminal."""

import sys
from collections.abc import Sequence

from torch import nn

from arguments import Settings
from data_utils.chat.conversations import ASSISTANT, SYSTEM, USER, Conversation
from data_utils.chat.template import ChatTemplate
from mastercopy.errors import printable
from mastercopy.runtime import ranks
from model.framing import Prompt
from model.spec import ModelSpec
from tasks.evaluation import map_batches
from tasks.generation.decoder import USUAL_LIMIT, Decoder, Request, strategy_of

_REPLY_SHARE = 4  # a prompt that has to lose turns leaves a quarter of the positions to the reply


def request_for_reply(
    template: ChatTemplate, conversation: Conversation, number: int, args: Settings, spec: ModelSpec
) -> Request:
    """Tokenise a conversation for its next reply. One that leaves the reply little room loses its oldest turns."""
    if not any(message["role"] == USER and message["content"].strip() for message in conversation.messages):
        raise conversation.error("there is no user's message to reply to. Give some text")
    positions = spec.config.max_position_embeddings
    limit = args.tgt_seq_length or max(USUAL_LIMIT, args.min_tgt_length)
    roomy = positions - min(limit, positions // _REPLY_SHARE)
    tokens, is_shortened = template.prompt_ids(conversation, roomy)
    if len(tokens) > positions:
        sizes = f"its last turn alone has {len(tokens):,} tokens, and the model {positions:,} positions"
        raise conversation.error(f"{sizes}. Shorten it")
    return Request(number, Prompt(tokens, [len(tokens)]), min(limit, spec.room_beside(len(tokens) - 1)), is_shortened)


class Dialogue:
    """A conversation with a model. Every rank must make the same calls, and rank 0 prints."""

    def __init__(self, args: Settings, spec: ModelSpec) -> None:
        assert spec.tokenizer.own_vocabulary is not None
        self._args, self._spec = args, spec
        self._template = ChatTemplate(spec.tokenizer.own_vocabulary)
        self._messages = [{"role": SYSTEM, "content": args.system_prompt}] if args.system_prompt else []
        self._shown = ""

    def request(self, text: str, number: int, where: str) -> Request:
        conversation = Conversation([*self._messages, {"role": USER, "content": text}], where)
        return request_for_reply(self._template, conversation, number, self._args, self._spec)

    def reply(self, model: nn.Module, text: str, request: Request) -> bool:
        """Print the reply to `text` as it is written, and remember both. Return whether the reply was cut."""
        self._shown = ""
        decoder = Decoder(model, self._spec.framing, self._args, strategy_of(self._args), self._show)
        (spans,) = map_batches(model, [request], 1, decoder.generate)
        reply = self._spec.tokenizer.decode(spans[0]).strip()
        self._print(f"{reply}\n")
        self._messages += [{"role": USER, "content": text}, {"role": ASSISTANT, "content": reply}]
        return request.cuts(spans)

    def _show(self, tokens: Sequence[int]) -> None:
        # A character whose bytes are in several tokens is held back until it is whole.
        self._print(self._spec.tokenizer.decode(tokens).rstrip("\ufffd").strip())

    def _print(self, text: str) -> None:
        if ranks.rank() == 0:
            sys.stdout.write(printable(text[len(self._shown) :], keep="\n\t"))
            sys.stdout.flush()
        self._shown = max(self._shown, text, key=len)

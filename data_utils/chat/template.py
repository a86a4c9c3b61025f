"""Rendering conversations with a model's chat template, through Transformers.

A template is a program that we cannot read, so we render small probes to learn what it takes and how it ends a turn.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from itertools import product
from os.path import commonprefix
from typing import Any, NamedTuple

import tokenizers

from data_utils.chat.conversations import ASSISTANT, SYSTEM, TOOL, USER, Conversation, Message
from data_utils.readers.files import SURROGATE
from data_utils.vocabularies import HuggingFaceVocabulary
from mastercopy import MastercopyError
from mastercopy.runtime.pretrained import quiet_transformers

# The probes' texts, which no template has.
ANSWER = "Zqanswer"
_QUESTION, _NEXT, _RULES, _FUNCTION, _KEY, _RESULT, _PURPOSE = (f"Zq{n}" for n in range(7))
_ASKING = {"role": USER, "content": _QUESTION}
_ANSWERING = {"role": ASSISTANT, "content": ANSWER}
_CALL = {"id": "call00001", "type": "function", "function": {"name": _FUNCTION, "arguments": {_KEY: ANSWER}}}
_CALLING = {"role": ASSISTANT, "content": "", "tool_calls": [_CALL]}
_RETURNING = {"role": TOOL, "content": _RESULT, "name": _FUNCTION, "tool_call_id": _CALL["id"]}
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "a"}}, "required": [_KEY]}
_TOOLS = [{"type": "function", "function": {"name": _FUNCTION, "description": _PURPOSE, "parameters": _PARAMETERS}}]
_TODAY = re.compile(r"""strftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")
THOUGHT_BEGINS, THOUGHT_ENDS = "<think>", "</think>"
_INLINE_REASONING = re.compile(rf"\s*(?:{THOUGHT_BEGINS})?(.*?){THOUGHT_ENDS}\s*", re.DOTALL)
OTHER_TEMPLATE = "Give --chat-template another, such as chatml"


class Ending(NamedTuple):
    """The token that ends an assistant's turn."""

    token: str
    is_rendered: bool = True  # if not, it appears only once another message follows, or never


class _Style(NamedTuple):
    """The form in which a template takes its messages."""

    content_in_parts: bool = False
    arguments_as_text: bool = False
    calls_without_content: bool = False
    reasoning_apart: bool = False  # whether the template adds `<think>` tags of its own to those in the content

    def apply(self, message: Message) -> Message:
        if not any(self):
            return message
        message = dict(message)
        if self.reasoning_apart and message["role"] == ASSISTANT and (inline := inline_reasoning(message)):
            message |= {"reasoning_content": inline[1].strip(), "content": message["content"][inline.end() :]}
        if self.content_in_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self.calls_without_content and "tool_calls" in message and not message["content"]:
            del message["content"]
        if self.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        return message


def inline_reasoning(message: Message) -> re.Match[str] | None:
    """Match the reasoning that a message's content begins with. The group leaves out the `<think>` tags."""
    return _INLINE_REASONING.match(message["content"]) if THOUGHT_ENDS in message["content"] else None


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


class ChatTemplate:
    """A vocabulary's chat template. If the template shows the date, it shows `day`, or else today."""

    def __init__(self, vocabulary: HuggingFaceVocabulary, day: date | None = None) -> None:
        self.vocabulary = vocabulary
        source = vocabulary.chat_template
        named = {each["name"]: each["template"] for each in source} if isinstance(source, list) else {"default": source}
        self.is_dated = any(map(_TODAY.search, named.values()))
        day = day or date.today()
        self.sources = {name: _TODAY.sub(lambda at: repr(day.strftime(at[2])), each) for name, each in named.items()}
        with quiet_transformers() as transformers:  # it only renders, so it needs no vocabulary
            empty = tokenizers.Tokenizer(tokenizers.models.WordLevel())
            self._renderer = transformers.PreTrainedTokenizerFast(tokenizer_object=empty)
        self._renderer.chat_template = self.sources
        added = sorted(filter(str.strip, vocabulary.added_tokens.values()), key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._style = _Style()
        self._choose_style()

    def render(self, conversation: Conversation, for_reply: bool = False) -> str:
        """Return the conversation's text. `for_reply` adds the start of the assistant's next turn."""
        variables = self.vocabulary.special_tokens | conversation.settings
        try:
            return self._renderer.apply_chat_template(
                self.in_its_style(conversation.messages),
                tools=conversation.tools,
                add_generation_prompt=for_reply,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template may raise anything
            reason = " ".join(str(error).split())[:200].rstrip(".")
            raise conversation.error(f"the chat template fails on it: {reason}") from error

    def in_its_style(self, messages: Sequence[Message]) -> list[Message]:
        return list(map(self._style.apply, messages))

    def probe(self, *messages: Message) -> str:
        has_calls = any("tool_calls" in message for message in messages)
        return self.render(Conversation(list(messages), "a test conversation", tools=_TOOLS if has_calls else None))

    def _shows(self, texts: Sequence[str], *messages: Message) -> bool:
        with suppress(MastercopyError):
            rendered = self.probe(*messages)
            return all(text in rendered for text in texts) and f"{{'{_KEY}'" not in rendered  # that is Python's syntax
        return False

    def _choose_style(self) -> None:
        if not self._shows([_QUESTION, ANSWER], _ASKING, _ANSWERING):
            self._style = _Style(content_in_parts=True)
        if not self._shows([_QUESTION, ANSWER], _ASKING, _ANSWERING):
            self._style = _Style()
            self.probe(_ASKING, _ANSWERING)  # raises the template's own error, if it has one
            raise MastercopyError(f"the chat template does not show the messages' texts. {OTHER_TEMPLATE}.")
        header = self.probe(_ASKING, _ANSWERING).partition(ANSWER)[0].removeprefix(self.probe(_ASKING))
        if header.strip() and not any("add_generation_prompt" in each for each in self.sources.values()):
            problem = f"the chat template ignores add_generation_prompt, so replies would begin with {header!r:.60}"
            raise MastercopyError(f"{problem}. Have it write that for a prompt. {OTHER_TEMPLATE}.")
        thinking = _ANSWERING | {"content": f"{THOUGHT_BEGINS}\n{_RULES}\n{THOUGHT_ENDS}\n\n{ANSWER}"}
        tags = self.probe(_ASKING, thinking).partition(_QUESTION)[2].count(THOUGHT_ENDS)
        plain = self._style._replace(reasoning_apart=tags > 1)
        for without_content, as_text in product((False, True), repeat=2):
            self._style = plain._replace(arguments_as_text=as_text, calls_without_content=without_content)
            self.has_calls = self._shows([ANSWER, _RESULT], _ASKING, _CALLING, _RETURNING)
            if self.has_calls:
                return
        self._style = plain

    def check(self, conversation: Conversation) -> None:
        """Refuse a conversation that the template or the tokenizer would turn into something else."""
        messages = conversation.messages
        if not self.has_calls and any("tool_calls" in message for message in messages):
            raise conversation.error(f"the chat template cannot show its tool calls. {OTHER_TEMPLATE}")
        text = json.dumps([messages, conversation.tools], ensure_ascii=False, default=str)
        if not text.isascii() and SURROGATE.search(text):
            raise conversation.error("it holds half of a surrogate pair, or bytes that are not UTF-8. Correct that")
        if self.vocabulary.settings.get("sanitize_control_tokens") and (found := self._added_token.search(text)):
            raise conversation.error(f"it spells the token {found[0]}, which this tokenizer would escape. Remove that")

    def left_out(self, conversation: Conversation) -> Iterator[str]:
        """Name the parts of a conversation's context that the template drops, as it will at inference."""
        if conversation.tools and not self._shows_tools:
            yield "tool definitions"
        if conversation.messages[0]["role"] == SYSTEM and not self._shows_system:
            yield "system prompt"
        if any(each["role"] == SYSTEM for each in conversation.messages[1:]) and not self._shows_later_system:
            yield "later system messages"

    @cached_property
    def _shows_tools(self) -> bool:
        with suppress(MastercopyError):
            return _PURPOSE in self.render(Conversation([_ASKING], "", tools=_TOOLS), for_reply=True)
        return False

    @cached_property
    def _shows_system(self) -> bool:
        return self._shows([_RULES], {"role": SYSTEM, "content": _RULES}, _ASKING)

    @cached_property
    def _shows_later_system(self) -> bool:
        return self._shows([_RULES], _ASKING, _ANSWERING, {"role": SYSTEM, "content": _RULES}, _ASKING)

    def tokens_in(self, text: str) -> list[str]:
        """Return the vocabulary's added tokens that a text spells, in order."""
        return self._added_token.findall(text)

    def markup(self) -> str:
        """Return the text of a plain conversation with two turns, which shows the template's own tokens."""
        messages = [_ASKING, _ANSWERING, _ASKING]
        return self.render(Conversation(messages, "a test conversation"), for_reply=True)

    def _after_answer(self, reply: Message, following: Message) -> tuple[str, str, str]:
        """Return what follows a reply's text: if it is the last, either way, and only if `following` comes next."""
        last = self.probe(_ASKING, reply).rpartition(ANSWER)[2]
        earlier = self.probe(_ASKING, reply, following).rpartition(ANSWER)[2].partition(following["content"])[0]
        both = commonprefix([last, earlier])
        return last, both, earlier[len(both) :]

    @cached_property
    def _stops(self) -> list[str]:
        return [self.vocabulary.decode([id]) for id in self.vocabulary.end_ids]

    @cached_property
    def reply_ending(self) -> Ending:
        last, both, later = self._after_answer(_ANSWERING, {"role": USER, "content": _NEXT})
        # A token that a word follows, such as a role's name, opens the next turn.
        closing = [each for each in self.tokens_in(both) if not re.search(rf"{re.escape(each)}\w", last)]
        known = [each for each in closing if each in self._stops]
        if found := known or closing[-1:] or self.tokens_in(last):
            return Ending(found[0])
        return Ending((self.tokens_in(later) or self._stops)[0], is_rendered=False)  # GLM-4 writes the next role

    @cached_property
    def call_ending(self) -> Ending:
        if not self.has_calls:
            return self.reply_ending
        last, _, later = self._after_answer(_CALLING, _RETURNING)
        if known := [each for each in self.tokens_in(last) if each in (self.reply_ending.token, *self._stops)]:
            return Ending(known[0])
        if self.reply_ending.is_rendered and self.tokens_in(last):
            return Ending(self.tokens_in(last)[-1])
        return Ending([*self.tokens_in(later), self.reply_ending.token][0], is_rendered=False)

    @property
    def end_ids(self) -> list[int]:
        """The ids at which a reply ends. The first ends one that calls no tool."""
        endings = dict.fromkeys(each.token for each in (self.reply_ending, self.call_ending))
        return [self.vocabulary.id_of(token) for token in endings]

    def prompt_ids(self, conversation: Conversation, most: int) -> tuple[list[int], bool]:
        """Return the ids that ask for the next reply, and whether turns were dropped.

        The oldest turns go until there are at most `most` ids, but the last one always stays.
        """
        self.check(conversation)
        messages = conversation.messages
        questions = [index for index, message in enumerate(messages) if message["role"] == USER] or [0]
        system = [message for message in messages[: questions[0]] if message["role"] == SYSTEM]

        def ids_from(turn: int) -> list[int]:
            kept = system + messages[questions[turn] :] if turn else messages
            return self.vocabulary.encode([self.render(replace(conversation, messages=kept), for_reply=True)])[0]

        if len(ids := ids_from(0)) <= most:
            return ids, False
        first = bisect_left(range(len(questions) - 1), True, key=lambda turn: len(ids_from(turn)) <= most)
        return ids_from(first), first > 0

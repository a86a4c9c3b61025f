"""Splitting an assistant's turn into the prompt that the model gets at inference, and the reply that it must write."""

import re
from collections import Counter
from dataclasses import replace
from os.path import commonprefix
from typing import NamedTuple

from data_utils.chat.conversations import ASSISTANT, Conversation
from data_utils.chat.template import (
    ANSWER,
    OTHER_TEMPLATE,
    THOUGHT_BEGINS,
    THOUGHT_ENDS,
    ChatTemplate,
    inline_reasoning,
)

_THINKING_ON = {"enable_thinking": True, "thinking": True}  # the templates' two names for the switch
_PART_OF_A_TAG = re.compile(r"<[^<>\s]*\Z")
_ANCHOR_LENGTH = 6  # a prompt's last characters, which are looked for in the whole conversation's text
_LONGEST_GAP = 32  # characters between those and a reply's text, such as an empty pair of `<think>` tags


class Turn(NamedTuple):
    prompt: str
    reply: str  # without the token that ends it
    end: str
    left_out: tuple[str, ...]  # the parts of the message that the template drops


class _Split(NamedTuple):
    prompt: str
    reply: str
    is_exact: bool = True  # whether the two make up the text that the template renders

    @property
    def opens_reasoning(self) -> bool:
        return self.prompt.rstrip().endswith(THOUGHT_BEGINS)


def turn_at(template: ChatTemplate, conversation: Conversation, index: int) -> Turn:
    """Return the assistant's message at `index` as it would be generated, with only the earlier ones before it."""
    conversation = replace(conversation, messages=conversation.messages[: index + 1])
    message = conversation.messages[-1]
    inline = inline_reasoning(message)
    reasoning = (message.get("reasoning_content") or (inline[1] if inline else "")).strip()
    text = message["content"][inline.end() if inline else 0 :].strip()

    split = _split(template, conversation)
    if reasoning and not (split.is_exact and reasoning in split.reply):  # the template may think only if told to
        thinking = _split(template, replace(conversation, settings=_THINKING_ON | conversation.settings))
        split = thinking if reasoning in thinking.reply or thinking.opens_reasoning else split
    reply = split.reply
    if split.opens_reasoning:
        reply = _closing_reasoning(reply, reasoning)
    elif inline and reasoning not in reply:  # some templates drop it even from the last turn
        reply = inline[0] + reply.lstrip()

    ending = template.call_ending if "tool_calls" in message else template.reply_ending
    if ending.is_rendered and ending.token in reply:
        reply = reply.rpartition(ending.token)[0]
    called = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
    if any(reply.count(name) < count for name, count in called.items()):
        raise conversation.error(f"the chat template drops a tool call of message {index + 1}. Give each a turn")
    parts = {"reasoning": reasoning, "text beside a tool call": text if "tool_calls" in message else ""}
    return Turn(split.prompt, reply, ending.token, tuple(name for name, part in parts.items() if part not in reply))


def _split(template: ChatTemplate, conversation: Conversation) -> _Split:
    history = replace(conversation, messages=conversation.messages[:-1])
    prompt = template.render(history, for_reply=True)
    whole = template.render(conversation)
    if whole.startswith(prompt):
        return _Split(prompt, whole[len(prompt) :])
    # A reply with a known text shows where the assistant's own part of `whole` begins.
    probe = replace(history, messages=[*history.messages, {"role": ASSISTANT, "content": ANSWER}])
    before_text = template.render(probe).rpartition(ANSWER)[0]
    shared = commonprefix([prompt, before_text, whole])
    if len(shared) >= len(template.render(history).rstrip()):  # the prompt only starts the reply in another way
        return _Split(prompt, whole[len(_PART_OF_A_TAG.sub("", shared)) :], is_exact=False)
    # Otherwise the history changes once a reply follows: Mistral's system prompt moves to the last question.
    earlier, anchor, gap = before_text.rpartition(prompt[-_ANCHOR_LENGTH:])
    header = earlier + anchor
    if not whole.startswith(header) or len(gap) > _LONGEST_GAP or template.reply_ending.token in gap:
        problem = f"the chat template does not let message {len(conversation.messages)} be told from its prompt"
        raise conversation.error(f"{problem}. {OTHER_TEMPLATE}")
    return _Split(prompt, whole[len(header) :], is_exact=False)


def _closing_reasoning(reply: str, reasoning: str) -> str:
    """Return a reply for a prompt that ends in `<think>`: any reasoning, then `</think>`, and then the answer."""
    if reply.lstrip().startswith(THOUGHT_BEGINS):
        reply = reply.partition(THOUGHT_BEGINS)[2].lstrip()
    thought, is_closed, answer = reply.partition(THOUGHT_ENDS)
    if is_closed and reasoning in thought:
        return reply
    answer = answer if is_closed else f"\n\n{reply.lstrip()}"
    return f"{reasoning}\n{THOUGHT_ENDS}{answer}" if reasoning else THOUGHT_ENDS + answer

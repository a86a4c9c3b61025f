"""Reading a row of OpenAI's, ShareGPT's or Alpaca's format, or a prompt with its completion, as a conversation."""

import json
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from data_utils.readers.row import Row, as_integer, parse_cell, plain
from mastercopy.errors import MastercopyError, some_of

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
_LISTS = ("messages", "conversations", "conversation")
KEY_FIELDS = ("prompt", "instruction", *_LISTS)  # every row has one of these
_CALL = "function_call"  # ShareGPT's role for an assistant's tool call
_ROLES = {
    **dict.fromkeys((SYSTEM, "developer"), SYSTEM),
    **dict.fromkeys((USER, "human"), USER),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "model", "bot"), ASSISTANT),
    **dict.fromkeys((TOOL, "observation", "function", "function_response", "tool_response", "ipython"), TOOL),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
}
_TEXT_FIELDS = ("content", "value", "text")
_TEXT_PARTS = ("text", "input_text", "output_text")
_WEIGHTS = {"0": False, "false": False, "1": True, "true": True}

Message = dict[str, Any]  # as Transformers' chat templates take it


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    where: str  # the file and line, for errors
    untrained: frozenset[int] = frozenset()  # indices of assistant messages that are only context
    tools: list[dict[str, Any]] | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # variables for the template, such as `enable_thinking`

    def error(self, problem: str) -> MastercopyError:
        return MastercopyError(f"{self.where}: {problem}.")

    def replies(self) -> Iterator[int]:
        """Yield the index of each message to train on. A blank one, or a greeting before any question, is not."""
        roles = [message["role"] for message in self.messages]
        first_question = roles.index(USER) if USER in roles else 0
        for index, message in enumerate(self.messages):
            is_reply = message["role"] == ASSISTANT and index > first_question and index not in self.untrained
            if is_reply and (message["content"].strip() or message.get("tool_calls")):
                yield index

    def unanswered(self) -> "Conversation":
        """Return the conversation without the assistant's messages at its end."""
        end = max((n for n, message in enumerate(self.messages, 1) if message["role"] != ASSISTANT), default=0)
        return replace(self, messages=self.messages[:end])

    def key(self) -> int:
        """Return a 64-bit hash that equal conversations share, whatever their format or their tool calls' ids."""
        said = [
            (each["role"], each["content"].strip(), [call["function"] for call in each.get("tool_calls", ())])
            for each in self.messages
        ]
        return xxhash.xxh3_64_intdigest(json.dumps(said, sort_keys=True).encode())


def conversation_of(row: Row) -> Conversation:
    read = _read_messages(row)
    if not any(message["content"].strip() for message, _ in read):
        raise row.error("the conversation is empty. Fill or remove the row")
    system = _first(row, "system", "system_prompt")
    if system and read[0][0]["role"] != SYSTEM:
        read.insert(0, (_said(SYSTEM, row.text(system)), False))
    elif system and read[0][0]["content"].strip() != row.text(system).strip():
        raise row.error(f"the field {system!r} and the first message give two system prompts. Remove one")
    messages = [message for message, _ in read]
    _link_tool_results(messages)
    untrained = frozenset(index for index, (_, is_trained) in enumerate(read) if not is_trained)
    settings = _parsed(row, "chat_template_kwargs", dict) if row.has("chat_template_kwargs") else {}
    return Conversation(messages, row.where, untrained, _tools(row), settings)


def _first(row: Row, *names: str) -> str | None:
    """Return the first of these fields that the row has a value for."""
    return next((name for name in names if row.has(name)), None)


def _first_named(row: Row, *names: str) -> str | None:
    """As `_first`, but the field may be empty or null."""
    present = {plain(name) for name, _ in row.cells}
    return next((name for name in names if name in present), None)


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _parsed(row: Row, name: str, kind: Any) -> Any:
    """Return a field's list or object, which may be stored as JSON in a text."""
    stored = row.get(name)
    value = parse_cell(stored)
    if not isinstance(value, kind):
        described = "a list" if kind is list else "a JSON object"
        raise row.error(f"the field {name!r} must be {described}, not {reprlib.repr(stored)}. Correct it")
    return _without_nulls(value) if row.arrow and value is stored else value


def _without_nulls(value: Any) -> Any:
    """Drop null fields at any depth. Arrow gives each object of a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _read_messages(row: Row) -> list[tuple[Message, bool]]:
    """Return each message, and whether it may be trained."""
    if name := _first(row, *_LISTS):
        read = _listed(row, name)
        return read + _answer(row) if read and read[-1][0]["role"] != ASSISTANT else read
    if _holds_messages(row, "prompt"):
        return [(message, False) for message, _ in _listed(row, "prompt")] + _answer(row)
    if _first_named(row, "instruction", "prompt") and (question := _question(row)):
        return [(message, True) for message in (*_history(row), _said(USER, question))] + _answer(row)
    if blank := _first_named(row, *KEY_FIELDS):
        raise row.error(f"the field {blank!r} is empty. Fill it, or remove the row")
    present = some_of([name.strip() for name, _ in row.cells], 12) or "none"
    expected = "messages, conversations, instruction with output, or prompt with completion"
    raise row.error(f"no field holds a conversation (present: {present}). Name them {expected}")


def _question(row: Row) -> str:
    """Join the fields of the user's message. Some files have both the parts and a `prompt` that is made of them."""
    texts = {name: row.text(name) for name in ("instruction", "prompt", "input", "context") if row.has(name)}
    if "prompt" in texts and texts.get("instruction", "").strip() and texts["instruction"] in texts["prompt"]:
        del texts["prompt" if _first_named(row, "input") else "instruction"]  # the prompt alone may say more
    return "\n\n".join(filter(str.strip, texts.values()))


def _history(row: Row) -> list[Message]:
    messages = []
    for pair in _parsed(row, "history", list) if row.has("history") else ():
        if not (isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(each, str) for each in pair)):
            raise row.error(f"the history must be pairs of a question and an answer, not {reprlib.repr(pair)}")
        messages += [_said(USER, pair[0]), _said(ASSISTANT, pair[1])]
    return messages


def _answer(row: Row) -> list[tuple[Message, bool]]:
    name = _first(row, "completion", "output", "response")
    if name is None:
        return []
    return _listed(row, name) if _holds_messages(row, name) else [(_said(ASSISTANT, row.text(name)), True)]


def _holds_messages(row: Row, name: str) -> bool:
    """Return whether a field is a list of messages, and not a text. A table's cell has to spell such a list."""
    value = parse_cell(row.get(name)) if row.is_table else row.get(name)
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not {"role", "from"}.isdisjoint(map(plain, first))


def _listed(row: Row, name: str) -> list[tuple[Message, bool]]:
    read: list[tuple[Message, bool]] = []
    for number, value in enumerate(_parsed(row, name, list), 1):
        item = Row.of(value, f"{row.where}, message {number}")
        spelt = item.text(_first(item, "role", "from") or "role")
        role = _ROLES.get(plain(spelt))
        if role is None:
            raise item.error(f"the role {reprlib.repr(spelt)} is not system, user, assistant or tool. Rename it")
        message, is_trained = _message(item, role), _is_trained(item, role)
        if role == _CALL and read and read[-1][0]["role"] == ASSISTANT and read[-1][1] == is_trained:
            read[-1][0].setdefault("tool_calls", []).extend(message["tool_calls"])  # one turn has them all
        else:
            read.append((message, is_trained))
    return read


def _is_trained(item: Row, role: str) -> bool:
    if role not in (ASSISTANT, _CALL):
        return False
    if name := _first(item, "mask", "masked"):
        raise item.error(f"the field {name!r} could mean either. Give a weight of 1 to train on the message, or 0")
    name = _first(item, "weight", "train", "training", "loss", "loss_mask")
    weight = plain(as_integer(item.get(name))) if name else "1"
    if weight not in _WEIGHTS:
        raise item.error(f"the {name} is {weight:.20}. Give 1 to train on the message, or 0 not to")
    return _WEIGHTS[weight]


def _message(item: Row, role: str) -> Message:
    name = _first(item, *_TEXT_FIELDS) or _first_named(item, *_TEXT_FIELDS) or "content"
    if role == _CALL:
        return _said(ASSISTANT, "") | {"tool_calls": _calls(item, name)}
    calls = _first(item, "tool_calls", _CALL) if role == ASSISTANT else None
    message = _said(role, "" if calls and item.get(name) is None else _content(item, name, role))
    if calls and (made := _calls(item, calls)):
        message["tool_calls"] = made
    if reasoning := _first(item, "reasoning_content", "thinking", "reasoning"):
        message["reasoning_content"] = item.text(reasoning)
    return message | {key: item.text(key) for key in ("name", "tool_call_id") if item.has(key)}


def _content(item: Row, name: str, role: str) -> str:
    """Return a message's text. Content in parts is joined, and a tool's result may be any JSON value."""
    value = item.get(name)
    if not isinstance(value, list | dict):
        return item.text(name)
    parts = (
        [{"text": each} if isinstance(each, str) else each for each in value] if isinstance(value, list) else [value]
    )
    odd = [each for each in parts if not _is_text_part(each)]
    if role == TOOL and (odd or not all(isinstance(each, dict) and "type" in each for each in value) or not parts):
        return json.dumps(value, ensure_ascii=False, default=str)
    if odd:
        raise item.error(f"only text can be trained on, and the content has {reprlib.repr(odd[0])}. Remove that part")
    return "".join(each["text"] for each in parts)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str)


def _calls(item: Row, name: str) -> list[dict[str, Any]]:
    listed = _parsed(item, name, list | dict)
    calls = []
    for value in listed if isinstance(listed, list) else [listed]:
        call = Row.of(parse_cell(value), item.where)
        function = call.row("function") if call.has("function") else call
        field = _first(function, "arguments", "parameters")
        arguments = _parsed(function, field, dict) if field else {}
        described = {"type": "function", "function": {"name": function.text("name"), "arguments": arguments}}
        calls.append(described | ({"id": call.text("id")} if call.has("id") else {}))
    return calls


def _link_tool_results(messages: list[Message]) -> None:
    """Give each tool call an id, and each result its call's id and name. Some templates need them."""
    waiting: dict[str, str] = {}
    count = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = {}
        for call in message.get("tool_calls", ()):
            count += 1
            waiting[call.setdefault("id", f"call{count:05}")] = call["function"]["name"]  # Mistral's need 9 characters
        if message["role"] == TOOL and waiting:
            answered = message.setdefault("tool_call_id", next(iter(waiting)))
            if name := waiting.pop(answered, None):
                message.setdefault("name", name)


def _tools(row: Row) -> list[dict[str, Any]] | None:
    name = _first(row, "tools", "functions")
    tools = [parse_cell(each) for each in _parsed(row, name, list)] if name else []
    for tool in tools:
        if not (isinstance(tool, dict) and ("name" in tool or isinstance(tool.get("function"), dict))):
            raise row.error(f"each of the {name} must be a function's JSON schema, not {reprlib.repr(tool)}")
    return [each if "function" in each else {"type": "function", "function": each} for each in tools] or None

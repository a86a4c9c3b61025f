"""Each format of conversations, in each of our file formats."""

import csv
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_utils.chat.samples import read_conversations
from data_utils.readers import json_files
from mastercopy import MastercopyError
from tests.support.chats import CALL, TOOLS, assistant, read, tool, user
from tests.support.programs import write_lines

SYSTEM = {"role": "system", "content": "Be brief."}
PLAIN = [SYSTEM, user("Add.\n\n1 and 2"), assistant("3")]


def sharegpt(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": PLAIN, "prompt": "is not read"},
        {"Messages": [SYSTEM | {"role": "developer"}, user(PLAIN[1]["content"]), {"Role": " Assistant", "content": 3}]},
        {"messages": [SYSTEM, user([{"type": "text", "text": "Add.\n\n"}, "1 and 2"]), assistant([{"text": "3"}])]},
        {"system": "Be brief.", "conversations": sharegpt(("human", "Add.\n\n1 and 2"), ("gpt", "3"))},
        {"system": "Be brief.", "instruction": "Add.", "input": "1 and 2", "output": "3"},
        {"system": "Be brief.", "instruction": "Add.", "context": "1 and 2", "response": 3},
        {"system": "Be brief.", "prompt": "Add.\n\n1 and 2", "completion": "3"},
        {"system": "Be brief.", "prompt": "Add.", "input": "1 and 2", "output": "3"},
        {"system": "Be brief.", "instruction": "Add.", "prompt": "1 and 2", "response": "3"},
        {"system": "Be brief.", "instruction": "Add.", "input": "1 and 2", "prompt": "Task: Add.", "output": "3"},
        {"messages": PLAIN[:2], "completion": "3"},
        {"prompt": PLAIN[:2], "completion": PLAIN[2:]},
    ],
)
def test_every_format_gives_the_same_conversation(row):
    conversation = read(**row)
    assert (conversation.messages, list(conversation.replies())) == (PLAIN, [2])
    assert conversation.key() == read(messages=PLAIN).key() != read(messages=PLAIN[1:]).key()


def test_a_field_is_not_lost_for_sharing_words_with_another():
    assert read(prompt="Divide 12 by:", input="2", output="6").messages[0] == user("Divide 12 by:\n\n2")
    assert read(instruction="Add", prompt="Add 1 and 2", output="3").messages[0] == user("Add 1 and 2")


def test_tool_calls_get_transformers_form():
    wanted = [user("Well?"), assistant("I ask.", tool_calls=[CALL]), tool('{"rain": true}')]
    function = CALL["function"]
    as_text = CALL | {"function": function | {"arguments": json.dumps(function["arguments"])}}
    openai = [user("Well?"), assistant("I ask.", tool_calls=[as_text]), {"role": "tool", "content": {"rain": True}}]
    turns = ("human", "Well?"), ("gpt", "I ask."), ("function_call", json.dumps(function))
    shared = sharegpt(*turns, ("observation", '{"rain": true}'))
    for row in (
        {"messages": openai, "tools": TOOLS},
        {"conversations": shared, "tools": json.dumps([TOOLS[0]["function"]])},
    ):
        assert (read(**row).messages, read(**row).tools) == (wanted, TOOLS)


def test_only_the_replies_that_count_are_trained():
    turns = [assistant("Hello!"), user("a"), assistant("b", weight=0), user("c"), assistant(" "), user("e")]
    assert list(read(messages=[*turns, assistant("f", weight=1.0), user("g")]).replies()) == [6]
    assert list(read(prompt=[user("a"), assistant("b"), user("c")], completion="d").replies()) == [3]
    assert list(read(instruction="c", output="d", history=[["a", "b"]]).replies()) == [1, 3]


def test_each_file_format_gives_the_same_conversations():
    other = CALL | {"function": {"name": "time", "arguments": {"zone": 1}}}
    rows = [{"messages": [user('a,\n"b"'), assistant("", tool_calls=[call])], "tools": TOOLS} for call in (CALL, other)]
    rows.append({"messages": PLAIN, "tools": None})
    write_lines("a.jsonl", rows)
    Path("a.json").write_text(json.dumps(rows, indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")  # which adds null fields
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *([json.dumps(row["messages"]), row["tools"]] for row in rows)])
    for name in ("a.jsonl", "a.json", "a.parquet", "a.csv"):
        found = [{"messages": each.messages, "tools": each.tools} for each in read_conversations([Path(name)], "utf-8")]
        assert found == rows, name


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "answer": "b"}, r": no field holds a conversation \(present: question, answer\)"),
        ({"messages": []}, ": the conversation is empty"),
        ({"prompt": "", "completion": "b"}, ": the field 'prompt' is empty"),
        ({"instruction": None, "output": "b"}, ": the field 'instruction' is empty"),
        ({"prompt": "a", "output": ["b", "c"]}, ": the field 'output' must be text"),
        ({"messages": [user("a"), assistant("b", mask=True)]}, ", message 2: the field 'mask' could mean either"),
        ({"messages": "hello"}, ": the field 'messages' must be a list"),
        ({"messages": [user("a"), {"role": "robot", "content": "b"}]}, ", message 2: the role 'robot'"),
        ({"messages": [user("a"), {"role": "assistant"}]}, ", message 2: the field 'content' is missing"),
        ({"messages": [user([{"type": "image_url"}])]}, ", message 1: only text can be trained on"),
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, ", message 2: the weight is 0.5"),
        (
            {"conversations": sharegpt(("human", "a"), ("function_call", "f(1"))},
            ", message 2: .* must be a JSON object",
        ),
        ({"messages": PLAIN, "tools": ["weather"]}, ": each of the tools must be"),
        ({"messages": PLAIN, "system": "Be long."}, ": .* two system prompts"),
        ({"instruction": "a", "history": ["b"]}, ": the history must be pairs"),
    ],
)
def test_a_row_that_cannot_be_used_is_named(row, message):
    with pytest.raises(MastercopyError, match=f"^a.jsonl, line 7{message}"):
        read(**row)


_VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), lambda each: st.lists(each, max_size=3))
_NAMES = st.sampled_from(["role", "content", "tool_calls", "function", "name", "arguments", "weight", "type", "text"])
_ODD = st.recursive(
    _VALUES | st.sampled_from(["user", "assistant", "tool", "function_call"]),
    lambda each: st.lists(each, max_size=3) | st.dictionaries(_NAMES, each, max_size=4),
)


@given(st.sampled_from(["user", "assistant", "tool", "function_call"]), st.dictionaries(_NAMES, _ODD, max_size=3))
def test_an_odd_message_is_read_or_named(role, fields):
    try:
        conversation = read(messages=[user("a"), {"role": role, "content": "b"} | fields])
    except MastercopyError as error:
        assert str(error).startswith("a.jsonl, line 7")  # noqa: PT017
    else:
        assert all(isinstance(message["content"], str) for message in conversation.messages)


@given(st.lists(st.dictionaries(st.text(), _VALUES), max_size=5), st.sampled_from([None, 1]), st.integers(2, 40))
def test_an_array_is_read_in_pieces_of_any_size(rows, indent, size):
    Path("a.json").write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_PIECE_SIZE", size)
        found = list(json_files.json_rows(Path("a.json"), "utf-8"))
    assert [dict(row.cells) for row in found] == rows
    starts = [n for n, line in enumerate(Path("a.json").read_text().split("\n"), 1) if line.startswith(" {")]
    lines = starts if indent else [1] * len(rows)
    assert [row.where for row in found] == [f"a.json, line {line}, row {n}" for n, line in enumerate(lines, 1)]


@pytest.mark.parametrize(
    "text", ['[{"a": 1},\n {"a": 2} {"a": 3}]', '[{"a": 1}, {"a":\n [1, nope]}]', '[{"a": 1}, {"a": "b']
)
@pytest.mark.parametrize("size", [3, 1000])
def test_a_broken_array_is_refused_at_the_place_that_python_names(text, size, monkeypatch):
    monkeypatch.setattr(json_files, "_PIECE_SIZE", size)
    Path("a.json").write_text(text)
    with pytest.raises(json.JSONDecodeError) as theirs:
        json.loads(text)
    with pytest.raises(MastercopyError, match=f"line {theirs.value.lineno}, column {theirs.value.colno}: not valid"):
        list(json_files.json_rows(Path("a.json"), "utf-8"))

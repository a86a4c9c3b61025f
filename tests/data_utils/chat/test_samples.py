"""The tokens that are trained, in each of the ways that chat finetuning is known to get them wrong."""

import random
import tracemalloc
from datetime import date
from pathlib import Path

import pytest

from data_utils.chat.chatml import CHATML
from data_utils.chat.samples import NO_REPLY, READ, SHORTENED, TOO_LONG, cached_samples, encode
from data_utils.chat.template import ChatTemplate
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import HUGGING_FACE
from mastercopy import MastercopyError
from tests.support import llamas
from tests.support.chats import (
    CALL,
    TEMPLATE,
    TOOLS,
    assistant,
    conversations,
    read,
    template_of,
    tokenizer_for,
    tool,
    trained_texts,
    trl_template,
    turns_of,
    user,
)
from tests.support.programs import write_lines

TWO_TURNS = [user("one"), assistant("two"), user("three"), assistant("four")]


def chatml():
    return template_of(tokenizer_for(CHATML))


def real(name):
    pytest.importorskip("trl")
    return template_of(tokenizer_for(trl_template(name)))


def cached(template, rows, limit=1000):
    write_lines("chats.jsonl", [{"messages": messages} for messages in rows])
    tokenizer = Tokenizer(TokenizerSpec(HUGGING_FACE), template.vocabulary)
    return cached_samples([Path("chats.jsonl")], tokenizer, template, limit, "utf-8", Path("cache"))


def test_a_template_needs_no_markers():
    assert "generation %}" not in CHATML
    assert trained_texts(chatml(), messages=TWO_TURNS) == ["two<|im_end|>", "four<|im_end|>"]
    assert turns_of(chatml(), messages=TWO_TURNS)[1] == 1


def test_the_end_token_is_trained_although_it_is_the_padding_token_too():
    tokenizer = tokenizer_for(CHATML)
    tokenizer.pad_token = tokenizer.eos_token = "<|im_end|>"
    sample = cached(template_of(tokenizer), [TWO_TURNS]).sample(0)
    assert tokenizer.decode(sample.targets) == "two<|im_end|>four<|im_end|>"
    assert tokenizer.decode(sample.tokens[sample.scored]) == "\ntwo\nfour"


def test_a_turn_ends_with_the_templates_token_and_not_with_eos():
    assert [real("gemma").vocabulary.decode([id]) for id in real("gemma").end_ids] == ["<end_of_turn>"]
    assert trained_texts(real("gptoss"), messages=[user("a"), assistant("", tool_calls=[CALL])])[0].endswith("<|call|>")


def test_a_template_without_an_end_token_gets_eos():
    plain = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    assert trained_texts(template_of(tokenizer_for(plain)), messages=TWO_TURNS) == [" two\n<EOS>", " four\n<EOS>"]


@pytest.mark.parametrize("kind", ["bytes with bos", "legacy", "metaspace"])
def test_the_ids_are_those_of_inference_with_one_start_token(kind):
    tokenizer = llamas.tokenizer_of(kind)
    tokenizer.chat_template = TEMPLATE
    template, rng = template_of(tokenizer), random.Random(kind)
    for _ in range(40):
        texts = ["".join(rng.choices([" ", "\n", "the", "riv", "er", ".", "<|eot|>"], k=4)) + "a" for _ in range(6)]
        messages = [(user, assistant)[index % 2](text) for index, text in enumerate(texts)]
        turns, _ = turns_of(template, messages=messages)
        for index, (prompt, reply) in zip((1, 3, 5), turns, strict=True):
            assert prompt == tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)["input_ids"]
            assert prompt.count(tokenizer.bos_token_id) == 1
            assert reply[-1] == 3
            assert template.vocabulary.decode(reply).replace(" ", "") == f"{texts[index]}<|eot|>".replace(" ", "")


def test_a_token_that_would_span_the_border_is_split_as_at_inference():
    tokenizer = tokenizer_for(CHATML, merges=[("Ċ", "t")])  # a line break and a "t" make one token
    turns, samples = turns_of(template_of(tokenizer), messages=TWO_TURNS)
    assert samples == 2  # in the second prompt, the first reply has the joined token
    for index, (prompt, reply) in zip((1, 3), turns, strict=True):
        assert prompt == tokenizer.apply_chat_template(TWO_TURNS[:index], add_generation_prompt=True)["input_ids"]
        assert tokenizer.decode(reply) == f"{TWO_TURNS[index]['content']}<|im_end|>"


def test_each_turn_keeps_the_reasoning_that_the_template_drops_from_history():
    template = real("qwen3")
    messages = [user("a"), assistant("b", reasoning_content="why"), user("c"), assistant("<think>\nhow\n</think>\n\nd")]
    turns, samples = turns_of(template, messages=messages)
    assert samples == 2
    assert "why" not in template.vocabulary.decode(turns[1][0])
    wanted = ["<think>\nwhy\n</think>\n\nb<|im_end|>", "<think>\nhow\n</think>\n\nd<|im_end|>"]
    assert trained_texts(template, messages=messages) == wanted


def test_two_replies_in_a_row_are_both_trained():
    found = trained_texts(real("qwen3"), messages=[user("a"), assistant("b"), assistant("c")])
    assert found == [f"<think>\n\n</think>\n\n{text}<|im_end|>" for text in "bc"]


def test_a_think_tag_of_the_prompt_is_not_trained():
    messages = [user("a"), assistant("b", reasoning_content="why")]
    assert trained_texts(real("qwen3_5_think"), messages=messages) == ["why\n</think>\n\nb<|im_end|>"]
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert trained_texts(real("qwen3"), messages=TWO_TURNS[:2], **off) == ["two<|im_end|>"]


def test_a_long_conversation_loses_whole_turns_and_one_without_a_target_is_counted():
    template = chatml()
    (whole,), _ = encode(template, read(messages=TWO_TURNS), 1000)
    assert trained_texts(template, len(whole), messages=TWO_TURNS) == ["two<|im_end|>", "four<|im_end|>"]
    assert trained_texts(template, len(whole) - 1, messages=TWO_TURNS) == ["two<|im_end|>"]
    rows = [TWO_TURNS, [user("x" * 99), assistant("y")], [user("x"), assistant("y" * 99)], [user("x"), assistant("")]]
    samples = cached(template, rows, len(whole) - 1)
    counts = {READ: [4, 1], SHORTENED: [1, 1], TOO_LONG: [2, 2], NO_REPLY: [1, 4]}
    assert samples.events == {name: [count, f"chats.jsonl, line {line}"] for name, (count, line) in counts.items()}
    assert len(samples) == 1
    with pytest.raises(MastercopyError, match=r"no reply in chats\.jsonl fits into 9 tokens"):
        cached(template, rows, 9)


def test_what_a_template_cannot_show_is_refused_or_counted():
    calling = [user("a"), assistant("I ask.", tool_calls=[CALL]), tool("b"), assistant("c")]
    with pytest.raises(MastercopyError, match=r"line 7: the chat template cannot show its tool calls.*chatml"):
        encode(real("smollm2"), read(messages=calling), 1000)
    with pytest.raises(MastercopyError, match=r"line 7: the chat template fails on it: System role not supported"):
        encode(real("gemma"), read(system="s", messages=TWO_TURNS), 1000)
    with pytest.raises(MastercopyError, match="line 7: the chat template drops a tool call of message 2"):
        encode(real("gptoss"), read(messages=[user("a"), assistant("", tool_calls=[CALL, CALL])]), 9000)
    with pytest.raises(MastercopyError, match="ignores add_generation_prompt"):
        template_of(tokenizer_for(TEMPLATE.partition("{% if add_generation_prompt")[0]))
    later = read(messages=[*TWO_TURNS[:2], {"role": "system", "content": "s"}, *TWO_TURNS[2:]])
    assert encode(real("gptoss"), later, 9000)[1] == {READ, "later system messages"}
    thinking = read(messages=[user("a"), assistant("b", reasoning_content="why")], tools=TOOLS)
    assert encode(real("smollm2"), thinking, 1000)[1] == {READ, "reasoning", "tool definitions"}
    assert encode(real("llama3_1"), read(messages=calling), 9000)[1] == {READ, "text beside a tool call"}
    assert encode(chatml(), read(messages=calling, tools=TOOLS, system="s"), 9000)[1] == {READ}
    escaping = template_of(tokenizer_for(CHATML), sanitize_control_tokens=True)
    with pytest.raises(MastercopyError, match="line 7: it spells the token"):
        encode(escaping, read(prompt="<|im_end|>", completion="b"), 1000)


def test_a_templates_date_is_the_given_day():
    template = ChatTemplate(real("llama3_2").vocabulary, date(2025, 3, 4))
    assert "Today Date: 04 Mar 2025" in template.render(read(messages=TWO_TURNS))


def test_equal_conversations_stay_on_one_side_whatever_their_order():
    def held_out(rows):
        samples = cached(chatml(), rows)
        sides = (samples.only(samples.held_out()), samples.only(~samples.held_out()))
        valid, train = ({each.tokens(index)[0].tobytes() for index in range(len(each))} for each in sides)
        assert (len(valid), len(train), len(valid | train)) == (5, 95, 100)
        return valid

    rows = conversations(100)
    assert held_out(rows * 3) == held_out(rows[::-1])


def test_the_rows_of_an_array_are_never_all_in_memory(monkeypatch):
    template, peaks = chatml(), []
    monkeypatch.setattr("data_utils.chat.samples._TOKENS_AT_ONCE", 1000)
    monkeypatch.setattr("data_utils.readers.json_files._PIECE_SIZE", 1000)
    tokenizer = Tokenizer(TokenizerSpec(HUGGING_FACE), template.vocabulary)
    for count in (100, 1000):
        Path("a.json").write_text("[" + ",".join([f'{{"prompt": "{"a" * 300}", "completion": "b"}}'] * count) + "]")
        monkeypatch.setattr("data_utils.corpus_cache.checksum", lambda _, count=count: str(count))  # it has a buffer
        tracemalloc.start()
        cached_samples([Path("a.json")], tokenizer, template, 1000, "utf-8", Path("cache"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 900 * 100


def test_rows_are_tokenised_once(monkeypatch):
    template = chatml()
    first = cached(template, conversations())
    monkeypatch.setattr("data_utils.chat.samples.encode", None)
    assert cached(template, conversations()).file.fingerprint == first.file.fingerprint

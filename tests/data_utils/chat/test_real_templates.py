"""Every real template in TRL's package, against Transformers' prompts and against the twin that TRL has marked."""

import re
from importlib.util import find_spec
from itertools import groupby

import pytest

from mastercopy import MastercopyError
from tests.support.chats import (
    CALL,
    TOOLS,
    assistant,
    template_of,
    tokenizer_for,
    tool,
    trl_template,
    trl_templates,
    turns_of,
    user,
)

NAMES = sorted(path.stem for path in trl_templates().glob("*.jinja")) if find_spec("trl") else []
THOUGHTS = "Ponder.", "Muse."
CASES = {
    "one turn": [user("Hello there."), assistant("Good day.")],
    "several turns": [user("Hello there."), assistant("Good day."), user("And now?"), assistant("Farewell.")],
    "a system prompt": [
        {"role": "system", "content": "Be brief."},
        user("A"),
        assistant("B."),
        user("C"),
        assistant("D."),
    ],
    "tool calls": [user("Hello there."), assistant("", tool_calls=[CALL]), tool("Rain"), assistant("Wet.")],
    "reasoning": [
        *(user("Hello there."), assistant("Good day.", reasoning_content=THOUGHTS[0])),
        *(user("And now?"), assistant("Farewell.", reasoning_content=THOUGHTS[1])),
    ],
    "inline reasoning": [user("Hello there."), assistant(f"<think>\n{THOUGHTS[0]}\n</think>\n\nGood day.")],
}

# A twin may differ from us in these ways. In each, its text is not what the model writes after the real prompt.
# The prompt has written `<think>`. The twin trains that again, or never closes it, or omits the line break after it.
OPENS_REASONING = (
    r"deepseek_r1_distill|deepseekv3|lfm2_2_5_v[35]|nemotron.*|olmo3_think.*|qwen3_(5_think|[68].*|thinking.*)"
)
# The twin drops the row's reasoning, or puts it after a `</think>` that the template has written already.
MISPLACES_REASONING = rf"{OPENS_REASONING}|deepseekv3_v[56]|deepseekv4.*|laguna.*|minicpmv4_7|qwen3_5_nothink"
# The real template ends the last turn with the end-of-text token. The twin was changed to end it like the others.
ENDS_OTHERWISE = "olmo3_instruct.*"
# After a tool's result the prompt opens no turn, so the model has to. The twin does not train that.
REOPENS_THE_TURN = "diffusion_gemma"
# These have no twin of their own, and render a turn otherwise than the revision whose twin we borrow.
OTHER_REVISION = "gemma4_v[26]|mistral_v2"
IN_PARTS = "llava|idefics|smolvlm"  # these take content only as a list of parts


def twin_of(name):
    """The marked template: the twin, the template itself, or the twin of its first revision."""
    own = [name] if "endgeneration" in trl_template(name) else []
    names = [f"{name}_training", *own, re.sub(r"_v\d+$", "", name) + "_training"]
    return next(trl_template(each) for each in names if each in NAMES)


def marked_by(twin, tokenizer, messages, tools):
    found = tokenizer.apply_chat_template(messages, tools=tools, chat_template=twin, return_assistant_tokens_mask=True)
    runs = groupby(zip(found["input_ids"], found["assistant_masks"], strict=True), lambda pair: pair[1])
    return [tokenizer.decode([id for id, _ in run]) for is_marked, run in runs if is_marked]


def without_reasoning(text):
    return " ".join(re.sub(rf"</?think>|{'|'.join(THOUGHTS)}", " ", text).split())


def difference(name, case, ours, theirs, end):
    """Name the known way in which the twin's turn differs from ours. Fail on any other."""
    theirs = theirs.partition(end)[0] + end * (end in theirs)  # nothing is generated after the end token
    if ours == theirs:
        return None
    if re.fullmatch(ENDS_OTHERWISE, name):
        assert ours.removesuffix(end) == theirs.removesuffix("<|im_end|>\n")
        return "end token"
    if re.fullmatch(OTHER_REVISION, name):
        assert ours.removesuffix(end).strip() == theirs.removesuffix(end).removesuffix("<|tool_response>")
        return "another revision"
    if re.fullmatch(REOPENS_THE_TURN, name):
        assert (case, ours) == ("tool calls", f"<|turn>model\n{theirs}")
        return "new turn"
    assert re.fullmatch(MISPLACES_REASONING if "reasoning" in case else OPENS_REASONING, name), (case, ours, theirs)
    assert without_reasoning(ours) == without_reasoning(theirs), case
    assert ours.count("</think>") == 1
    assert "<think>" not in ours
    return "think tags"


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_training")])
def test_we_train_what_the_marked_twin_does_after_the_prompt_of_inference(name):
    tokenizer, twin = tokenizer_for(trl_template(name)), twin_of(name)
    template = template_of(tokenizer)
    for case, messages in CASES.items():
        tools = TOOLS if case == "tool calls" else None
        given = template.in_its_style(messages) if case != "inline reasoning" or re.match(IN_PARTS, name) else messages
        try:
            turns, _ = turns_of(template, messages=messages, tools=tools)
        except MastercopyError as error:
            assert case in ("a system prompt", "tool calls"), error  # noqa: PT017
            assert not _can_show(tokenizer, given, tools), error  # noqa: PT017
            continue
        places = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for (prompt, reply), index in zip(turns, places, strict=True):
            switches = [{}, {"enable_thinking": True, "thinking": True}] if "reasoning" in case else [{}]
            ask = {"tools": tools, "add_generation_prompt": True, "return_dict": False}
            assert prompt in [tokenizer.apply_chat_template(given[:index], **ask, **each) for each in switches], case
            assert [id in template.end_ids for id in reply] == [False] * (len(reply) - 1) + [True], case
            # The twin too gets the conversation only up to this turn, since it would render that as history.
            theirs = marked_by(twin, tokenizer, (given if re.match(IN_PARTS, name) else messages)[: index + 1], tools)[
                -1
            ]
            if kind := difference(name, case, tokenizer.decode(reply), theirs, tokenizer.decode(reply[-1])):
                print(f"{kind}: {name}, {case}")


def _can_show(tokenizer, messages, tools):
    try:
        text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    except Exception:
        return False
    return tools is None or ("Oslo" in text and "Rain" in text)

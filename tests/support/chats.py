"""Conversations, and tokenizers for the real chat templates in TRL's package."""

import json
import random
import re
from importlib.util import find_spec
from pathlib import Path

import tokenizers
import transformers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from data_utils.chat.conversations import conversation_of
from data_utils.chat.samples import encode
from data_utils.chat.template import ChatTemplate
from data_utils.readers.row import Row
from data_utils.vocabularies import HuggingFaceVocabulary
from tests.conftest import sentence
from tests.support import llamas

_MARKER = re.compile(r"<[|\uff5c]?/?[\w\u2581]+[|\uff5c]?>|\[/?[A-Z_]{3,}\]")
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "where"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Tell the weather.", "parameters": _SCHEMA}}
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:\n{{ m.content }}<|eot|>\n{% endfor %}"
    "{% if add_generation_prompt %}a:\n{% endif %}"
)
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def tool(text):
    return {"role": "tool", "content": text, "name": "weather", "tool_call_id": CALL["id"]}


def trl_templates():
    return Path(find_spec("trl").origin).with_name("chat_templates")


def trl_template(name):
    return (trl_templates() / f"{name}.jinja").read_text()


def tokenizer_for(template, merges=()):
    """A token for each byte and for each of the template's markers, as the real model has."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = tokenizers.Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, list(merges)))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<BOS>", eos_token="<EOS>")
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in dict.fromkeys(_MARKER.findall(template))])
    tokenizer.chat_template = template
    return tokenizer


def template_of(tokenizer, **settings):
    settings |= {"chat_template": tokenizer.chat_template, **tokenizer.special_tokens_map}
    files = {"tokenizer.json": tokenizer.backend_tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}
    return ChatTemplate(HuggingFaceVocabulary({name: text.encode() for name, text in files.items()}.get))


def save_chat_model(name="smollm2", template=TEMPLATE, stops=(2, 3)):
    """A tiny Llama whose turns end with `<|eot|>`, the id 3. Its `eos_token` is 2."""
    folder = Path(llamas.save(name, "chat-model"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    settings = {"eos_token_id": list(stops), "do_sample": True, "temperature": 5.0}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return str(folder)


def conversations(count=40):
    """Of one to three turns. Each reply repeats its question's first word, which a tiny model can learn."""
    rng = random.Random(0)
    questions = [[sentence(rng) for _ in range(rng.randint(1, 3))] for _ in range(count)]
    return [[each for text in own for each in (user(text), assistant(f"so {text.split()[0]}"))] for own in questions]


def read(**fields):
    return conversation_of(Row.of(json.loads(json.dumps(fields)), "a.jsonl, line 7"))


def turns_of(template, limit=10**6, **fields):
    """Each trained stretch, as (the ids before it, its own ids); and the number of samples."""
    samples, _ = encode(template, read(**fields), limit)
    turns = []
    for marked in samples:
        plain = [~each if each < 0 else each for each in marked]
        for place, each in enumerate(marked):
            if each < 0 and marked[place - 1] >= 0:
                turns.append((plain[:place], []))
            if each < 0:
                turns[-1][1].append(~each)
    return turns, len(samples)


def trained_texts(template, limit=10**6, **fields):
    return [template.vocabulary.decode(reply) for _, reply in turns_of(template, limit, **fields)[0]]

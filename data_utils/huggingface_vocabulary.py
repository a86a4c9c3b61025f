"""A Hugging Face model's own tokenizer, taken as its tokenizer.json describes it."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import tokenizers

from mastercopy import MastercopyError
from mastercopy.formats.sources.huggingface import parse_json

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
GENERATION = "generation_config.json"
FILES = (TOKENIZER, SETTINGS, SPECIAL_TOKENS, GENERATION, "chat_template.jinja")
_STAGES = ("normalizer", "pre_tokenizer", "decoder")


class HuggingFaceVocabulary:
    """A tokenizer with its own special tokens. `files` holds its files unchanged, for checkpoints and exports."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self.files = {name: data for name in FILES if (data := read(name)) is not None}
        if TOKENIZER not in self.files:
            remedy = "Transformers writes one: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            raise MastercopyError(f"it holds no {TOKENIZER}. {remedy}.")
        if GENERATION not in self.files and (config := read("config.json")):  # where Transformers then looks
            ids = {key: value for key, value in parse_json(config, "config.json").items() if key.endswith("_token_id")}
            self.files[GENERATION] = json.dumps(ids).encode()
        self.data = self.files[TOKENIZER]
        description = self._json(TOKENIZER) | {"padding": None, "truncation": None}
        self._opening = tokenizers.Tokenizer.from_str(json.dumps(description))
        stages = {stage: _without_added_space(description.get(stage)) for stage in _STAGES}
        self._continuing = tokenizers.Tokenizer.from_str(json.dumps(description | stages))
        self.stages = {"opening": {stage: description.get(stage) for stage in _STAGES}, "continuing": stages}
        self.marks_start = self.encode(["a"]) != self.encode(["a"], continuing=True)
        self.start_ids = self._find_start_ids()
        self.end_ids = self._find_end_ids()

    def _json(self, name: str) -> dict[str, Any]:
        return parse_json(self.files[name], name) if name in self.files else {}

    def _find_start_ids(self) -> list[int]:
        """Return the tokens that the tokenizer puts before every text, such as Llama's BOS."""
        encoding = self._opening.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    def _find_end_ids(self) -> list[int]:
        """Return the token that ends a text, and after it any others at which generation stops."""
        token = self._json(SETTINGS).get("eos_token") or self._json(SPECIAL_TOKENS).get("eos_token")
        text = token.get("content") if isinstance(token, dict) else token
        own = self._opening.token_to_id(text) if isinstance(text, str) else None
        stops = self._json(GENERATION).get("eos_token_id")
        listed = [own, *(stops if isinstance(stops, list) else [stops])]
        known = [id for id in listed if isinstance(id, int) and id >= 0 and self._opening.id_to_token(id)]
        if not known:
            raise MastercopyError(f"its {SETTINGS} names no eos_token of the vocabulary. Add one.")
        return list(dict.fromkeys(known))

    def pieces(self) -> list[str]:
        by_id = {id: piece for piece, id in self._opening.get_vocab().items()}
        return [by_id.get(id, "") for id in range(max(by_id) + 1)]

    def encode(self, texts: Sequence[str], continuing: bool = False) -> list[list[int]]:
        tokenizer = self._continuing if continuing else self._opening
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._continuing.decode(ids, skip_special_tokens=False)


def _without_added_space(stage: Any) -> Any:
    """Return a stage of a tokenizer, without the space that Llama 2's adds before a text and strips on decoding.

    A piece that continues a text must get none: "," would become " ,", and " Yes" two tokens.
    """
    if isinstance(stage, list):
        return [kept for each in stage if (kept := _without_added_space(each)) is not None]
    if not isinstance(stage, dict):
        return stage
    kind = stage.get("type")
    if kind == "Prepend" or (kind == "Strip" and "content" in stage):
        return None
    if kind == "Metaspace":
        return stage | {"prepend_scheme": "never", "add_prefix_space": False}
    if kind == "ByteLevel":
        return stage | {"add_prefix_space": False}
    return {key: _without_added_space(value) for key, value in stage.items()}

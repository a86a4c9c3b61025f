"""The base vocabularies: WordPiece, byte-level BPE, SentencePiece, bytes, and Hugging Face tokenizers."""

import json
from collections.abc import Callable, Container, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, cast

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from data_utils import huggingface_tokenizer
from data_utils.huggingface_tokenizer import (
    CHAT_TEMPLATE,
    GENERATION,
    PROCESSORS_TEMPLATE,
    SETTINGS,
    SPECIAL_TOKENS,
    TOKENIZER,
)
from mastercopy import MastercopyError
from mastercopy.formats.imports.huggingface import parse_json
from mastercopy.runtime.hub import model_file

BERT, BPE, CHINESE, BYTE = "BertWordPieceTokenizer", "GPT2BPETokenizer", "ChineseSPTokenizer", "ByteTokenizer"
HUGGING_FACE = "HuggingFaceTokenizer"
FILE_NAMES = {BERT: "tokenizer.json", BPE: "tokenizer.json", HUGGING_FACE: "tokenizer.json", CHINESE: "tokenizer.model"}
DEFAULT_NAMES = {BERT: "bert-base-uncased", BPE: "gpt2", CHINESE: "chinese_sentencepiece/cog-pretrain.model"}
_SAME_VOCABULARY = {"bert-large-uncased": "bert-base-uncased", "roberta-large": "roberta", "roberta-base": "roberta"}
_CACHE_OF_2021 = Path(".pytorch_pretrained_bert")
_OF_A_TEMPLATE = ("chat_template", "response_template", "chat_control_tokens")  # tokenizer settings
_STAGES = ("normalizer", "pre_tokenizer", "decoder")
FIRST, SECOND = -1, -2  # placeholder ids for the first and second text in a `Frame`
_PLACEHOLDER = 2**31  # an id that no vocabulary has

Frame = Sequence[tuple[int, int]]  # the tokens of a model's input, each with its token type


class Vocabulary(Protocol):
    """A mapping between text and token ids, without GLM's special tokens."""

    data: bytes  # the vocabulary file's content, which is saved in checkpoints

    def pieces(self) -> list[str]:
        """Return the string of each id."""

    def encode(self, texts: Sequence[str], continuing: bool = False) -> list[list[int]]:
        """Return each text's ids. With `continuing`, the texts follow other tokens."""

    def decode(self, ids: Sequence[int]) -> str: ...


class _Bytes:
    data = b""

    def pieces(self) -> list[str]:
        return [chr(byte) for byte in range(256)]

    def encode(self, texts: Sequence[str], continuing: bool = False) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")


class _WordPieceOrBpe:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self._tokenizer = tokenizers.Tokenizer.from_buffer(data)

    def pieces(self) -> list[str]:
        ids = self._tokenizer.get_vocab()
        return sorted(ids, key=ids.__getitem__)

    def encode(self, texts: Sequence[str], continuing: bool = False) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


class _SentencePiece:
    def __init__(self, data: bytes) -> None:
        try:
            import sentencepiece
        except ImportError as error:
            raise MastercopyError(f"{CHINESE} needs SentencePiece. Install the 'chinese' extra.") from error
        self.data = data
        self._model = sentencepiece.SentencePieceProcessor(model_proto=data)

    def pieces(self) -> list[str]:
        return self._model.id_to_piece(list(range(self._model.get_piece_size())))

    def encode(self, texts: Sequence[str], continuing: bool = False) -> list[list[int]]:
        return self._model.encode(list(texts))

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))


class HuggingFaceVocabulary:
    """A Hugging Face model's tokenizer, from the `files` that a checkpoint keeps. tokenizer.json decides the ids."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self.files = {name: data for name in huggingface_tokenizer.FILES if (data := read(name)) is not None}
        self.data = self.files[TOKENIZER]
        description = self.json(TOKENIZER) | {"padding": None, "truncation": None}
        self._opening = tokenizers.Tokenizer.from_str(json.dumps(description))
        stages = {stage: _without_added_space(description.get(stage)) for stage in _STAGES}
        self._continuing = tokenizers.Tokenizer.from_str(json.dumps(description | stages))
        self.stages = {"opening": {stage: description.get(stage) for stage in _STAGES}, "continuing": stages}
        self.marks_start = self.encode(["a"]) != self.encode(["a"], continuing=True)
        self.added_tokens = {id: token.content for id, token in self._opening.get_added_tokens_decoder().items()}
        self.settings = self.json(SPECIAL_TOKENS) | {key: each for key, each in self.json(SETTINGS).items() if each}
        single = [id for id, _ in self.frames[0]]
        self.start_ids = single[: single.index(FIRST)]  # the special tokens, such as BOS, that start every text
        self.end_ids = self._find_end_ids()

    def json(self, name: str) -> dict[str, Any]:
        return parse_json(self.files[name], name) if name in self.files else {}

    @cached_property
    def frames(self) -> tuple[Frame, Frame]:
        """The special tokens that Transformers puts around one text, and around a pair."""
        has_types = "token_type_ids" in self.settings.get("model_input_names", ())
        first, second = tokenizers.Encoding(), tokenizers.Encoding()
        first.pad(1, pad_id=_PLACEHOLDER)
        second.pad(1, pad_id=_PLACEHOLDER + 1, pad_type_id=1)
        frames = []
        for framed in (self._opening.post_process(first), self._opening.post_process(first, second)):
            ids = [{_PLACEHOLDER: FIRST, _PLACEHOLDER + 1: SECOND}.get(id, id) for id in framed.ids]
            frames.append([(id, kind * has_types) for id, kind in zip(ids, framed.type_ids, strict=True)])
        return frames[0], frames[1]

    @property
    def kind(self) -> str:
        """The tokenizer type of the 2021 code that has the same algorithm, or else `HUGGING_FACE`."""
        if isinstance(self._opening.model, models.WordPiece):
            return BERT
        return BPE if isinstance(self._opening.model, models.BPE) and _is_byte_level(self._opening) else HUGGING_FACE

    def special_id(self, role: str) -> int | None:
        """Return the id of the token that has a role, such as "mask_token", or None if there is none."""
        return self._opening.token_to_id(self.special_tokens[role]) if role in self.special_tokens else None

    def id_of(self, token: str) -> int:
        return cast(int, self._opening.token_to_id(token))

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The text of each token that has a role, such as "bos_token"."""
        tables = (self.settings.get(key) for key in ("extra_special_tokens", "model_specific_special_tokens"))
        tokens = {role: token for table in tables if isinstance(table, dict) for role, token in table.items()}
        tokens |= {role: token for role, token in self.settings.items() if role.endswith("_token")}
        texts = {role: token.get("content") if isinstance(token, dict) else token for role, token in tokens.items()}
        return {role: text for role, text in texts.items() if isinstance(text, str)}

    @property
    def chat_template(self) -> Any:
        """The chat template as Transformers takes it: a text, or a list of named ones. None if there is none."""
        if CHAT_TEMPLATE in self.files:
            return self.files[CHAT_TEMPLATE].decode()
        return self.settings.get("chat_template") or self.json(PROCESSORS_TEMPLATE).get("chat_template")

    def with_chat_template(self, template: Any) -> "HuggingFaceVocabulary":
        files = {name: data for name, data in self.files.items() if name not in (CHAT_TEMPLATE, PROCESSORS_TEMPLATE)}
        settings = {key: value for key, value in self.json(SETTINGS).items() if key not in _OF_A_TEMPLATE}
        if isinstance(template, str):
            files[CHAT_TEMPLATE] = template.encode()
        else:
            settings["chat_template"] = template
        return HuggingFaceVocabulary((files | {SETTINGS: json.dumps(settings, indent=2).encode()}).get)

    def with_end_ids(self, ids: Sequence[int]) -> "HuggingFaceVocabulary":
        """Return the vocabulary with generation stopping at `ids` too."""
        if set(ids) <= set(self.end_ids):
            return self
        settings = self.json(GENERATION) | {"eos_token_id": list(dict.fromkeys([*self.end_ids, *ids]))}
        return HuggingFaceVocabulary((self.files | {GENERATION: json.dumps(settings, indent=2).encode()}).get)

    def _find_end_ids(self) -> list[int]:
        """Return the EOS id, followed by any other ids that stop generation. An encoder may have only a separator."""
        stops = self.json(GENERATION).get("eos_token_id")
        listed = [self.special_id("eos_token"), *(stops if isinstance(stops, list) else [stops])]
        known = [id for id in listed if isinstance(id, int) and id >= 0 and self._opening.id_to_token(id)]
        if not known and (separator := self.special_id("sep_token")) is not None:
            return [separator]
        if not known:
            raise MastercopyError(f"the {SETTINGS} names no eos_token that the model has. Add one.")
        return list(dict.fromkeys(known))

    def with_tokens(self, texts: Sequence[str], special: Container[str] = ()) -> "HuggingFaceVocabulary":
        """Return the vocabulary with each text as one token. New ones get the next ids.

        Transformers' pipelines leave the `special` ones out of their texts.
        """
        grown = tokenizers.Tokenizer.from_buffer(self.data)
        new = [text for text in texts if text not in self.added_tokens.values()]
        grown.add_tokens([AddedToken(text, normalized=False, special=text in special) for text in new])
        return self._with_description(grown.to_str()) if new else self

    def within(self, rows: int) -> "HuggingFaceVocabulary":
        """Return the vocabulary without the added tokens for which a table of `rows` rows has no row."""
        description = self.json(TOKENIZER)
        description["added_tokens"] = [token for token in description["added_tokens"] if token["id"] < rows]
        return self._with_description(json.dumps(description, ensure_ascii=False))

    def _with_description(self, text: str) -> "HuggingFaceVocabulary":
        files = self.files | {TOKENIZER: text.encode()}
        files.pop("added_tokens.json", None)  # it would be out of date
        return HuggingFaceVocabulary(files.get)

    def as_gpt2s(self) -> Vocabulary | None:
        """Return the vocabulary as the 2021 code's BPE, or None if that would change any id."""
        is_plain = self.kind == BPE and not self.start_ids and self.added_tokens == {self.end_ids[0]: "<|endoftext|>"}
        return _WordPieceOrBpe(_serialise(tokenizers.Tokenizer.from_buffer(self.data))) if is_plain else None

    def pieces(self) -> list[str]:
        by_id = {id: piece for piece, id in self._opening.get_vocab().items()}
        return [by_id.get(id, "") for id in range(max(by_id) + 1)]

    def encode(self, texts: Sequence[str], continuing: bool = False) -> list[list[int]]:
        tokenizer = self._continuing if continuing else self._opening
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._continuing.decode(ids, skip_special_tokens=False)


def _without_added_space(stage: Any) -> Any:
    """Rewrite one stage of tokenizer.json, such as the normalizer, to neither add nor strip a leading space.

    Llama 2 adds a leading space, which is wrong in the middle of a text: "," would become " ,".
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


def stored_vocabulary(kind: str, read: Callable[[str], bytes | None]) -> Vocabulary | None:
    """Rebuild a vocabulary from a checkpoint's files, or return None if `read` finds none."""
    if kind == BYTE:
        return _Bytes()
    data = read(FILE_NAMES[kind])
    if not data:
        return None
    return HuggingFaceVocabulary(read) if kind == HUGGING_FACE else _from_bytes(kind, data)


def _from_bytes(kind: str, data: bytes) -> Vocabulary:
    return _SentencePiece(data) if kind == CHINESE else _WordPieceOrBpe(data)


def find_vocabulary(kind: str, name: str | None) -> Vocabulary:
    """Load the vocabulary called `name`: a folder, a Hugging Face model or, for SentencePiece, a file."""
    if kind == BYTE:
        return _Bytes()
    if kind == HUGGING_FACE:
        return _models_own(name)
    advice = "" if name or kind == CHINESE else f" --tokenizer-type {BYTE} needs no download."
    name = name or DEFAULT_NAMES[kind]
    flag = "--tokenizer-path" if kind == CHINESE else "--tokenizer-model-type"
    try:
        data = Path(name).read_bytes() if kind == CHINESE else _serialise(_find_tokenizer(kind, name))
        return _from_bytes(kind, data)
    except Exception as error:  # the tokenizers library raises bare Exception
        raise MastercopyError(f"{flag} {name} gives no vocabulary for {kind}: {error}{advice}") from error


def _models_own(name: str | None) -> Vocabulary:
    if not name:
        raise MastercopyError(f"{HUGGING_FACE} needs --tokenizer-model-type, a Hugging Face model's folder or name.")
    files, probes = huggingface_tokenizer.resolve(name)
    try:
        vocabulary = HuggingFaceVocabulary(files.get)
    except MastercopyError as error:
        raise MastercopyError(f"the tokenizer of {name} cannot be used: {error}") from error
    for text, ids in zip(probes, vocabulary.encode(list(probes)), strict=True):
        if ids != probes[text]:
            problem = f"the tokenizer of {name} reads {text!r} otherwise than its own {TOKENIZER} does"
            raise MastercopyError(f"{problem}. Check its {SETTINGS} for settings such as split_special_tokens.")
    count = len(vocabulary.pieces())
    if beyond := [id for frame in vocabulary.frames for id, _ in frame if id >= count]:
        problem = f"the tokenizer of {name} adds the token id {beyond[0]} to each text, but has only {count} tokens"
        raise MastercopyError(f"{problem}. Correct the post_processor in its {TOKENIZER}.")
    return vocabulary


def _is_byte_level(tokenizer: tokenizers.Tokenizer) -> bool:
    return not tokenizer.decoder or isinstance(tokenizer.decoder, decoders.ByteLevel)


def _find_tokenizer(kind: str, name: str) -> tokenizers.Tokenizer:
    """Load a tokenizer. Try the 2021 code's cache folder, then tokenizer.json, then the vocabulary files."""
    files = ["vocab.txt"] if kind == BERT else ["vocab.json", "merges.txt"]
    paths: list[Path | None] = [_CACHE_OF_2021 / f"{name}-{file}" for file in files]
    if not all(path and path.is_file() for path in paths):
        name = name if Path(name).is_dir() else _SAME_VOCABULARY.get(name, name)
        if tokenizer_json := model_file(name, "tokenizer.json"):
            tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_json))
            if not isinstance(tokenizer.model, models.WordPiece if kind == BERT else models.BPE):
                raise MastercopyError(f"it is {type(tokenizer.model).__name__}. Change --tokenizer-type.")
            if kind != BERT and not _is_byte_level(tokenizer):
                raise MastercopyError(f"it is no byte-level BPE like GPT-2's. Give --tokenizer-type {HUGGING_FACE}.")
            return tokenizer
        paths = [model_file(name, file) for file in files]
    if not all(paths):
        raise MastercopyError(f"it holds neither tokenizer.json nor {' and '.join(files)}.")
    if kind == BERT:
        tokenizer = tokenizers.Tokenizer(models.WordPiece.from_file(str(paths[0]), unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=tokenizer.token_to_id("A") is None)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    else:
        tokenizer = tokenizers.Tokenizer(models.BPE.from_file(*map(str, paths)))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def _serialise(tokenizer: tokenizers.Tokenizer) -> bytes:
    """Return the tokenizer as JSON, without its padding, truncation and special tokens, which `Tokenizer` handles."""
    is_wordpiece = isinstance(tokenizer.model, models.WordPiece)
    tokenizer.decoder = decoders.WordPiece(cleanup=False) if is_wordpiece else decoders.ByteLevel()
    config = json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None, "post_processor": None}
    vocab = config["model"]["vocab"]
    config["added_tokens"] = [token for token in config["added_tokens"] if token["content"] not in vocab]
    return json.dumps(config, ensure_ascii=False, separators=(",", ":")).encode()

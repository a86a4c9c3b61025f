"""The base vocabularies: WordPiece, byte-level BPE, SentencePiece, bytes, and Hugging Face tokenizers."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from mastercopy import MastercopyError
from mastercopy.formats.imports.huggingface import parse_json
from mastercopy.runtime.hub import model_file, optional_file

BERT, BPE, CHINESE, BYTE = "BertWordPieceTokenizer", "GPT2BPETokenizer", "ChineseSPTokenizer", "ByteTokenizer"
HUGGING_FACE = "HuggingFaceTokenizer"
FILE_NAMES = {BERT: "tokenizer.json", BPE: "tokenizer.json", HUGGING_FACE: "tokenizer.json", CHINESE: "tokenizer.model"}
DEFAULT_NAMES = {BERT: "bert-base-uncased", BPE: "gpt2", CHINESE: "chinese_sentencepiece/cog-pretrain.model"}
_SAME_VOCABULARY = {"bert-large-uncased": "bert-base-uncased", "roberta-large": "roberta", "roberta-base": "roberta"}
_CACHE_OF_2021 = Path(".pytorch_pretrained_bert")
_TOKENIZER = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_GENERATION = "generation_config.json"
HUGGING_FACE_FILES = (_TOKENIZER, _SETTINGS, _SPECIAL_TOKENS, _GENERATION, "chat_template.jinja")
_STAGES = ("normalizer", "pre_tokenizer", "decoder")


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
    """A Hugging Face model's tokenizer. `files` keeps the original files, to be saved in checkpoints."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self.files = {name: data for name in HUGGING_FACE_FILES if (data := read(name)) is not None}
        if _TOKENIZER not in self.files:
            remedy = "Transformers writes one: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            raise MastercopyError(f"it holds no {_TOKENIZER}. {remedy}.")
        if _GENERATION not in self.files and (config := read("config.json")):  # the same fallback as Transformers
            ids = {key: value for key, value in parse_json(config, "config.json").items() if key.endswith("_token_id")}
            self.files[_GENERATION] = json.dumps(ids).encode()
        self.data = self.files[_TOKENIZER]
        description = self._json(_TOKENIZER) | {"padding": None, "truncation": None}
        self._opening = tokenizers.Tokenizer.from_str(json.dumps(description))
        stages = {stage: _without_added_space(description.get(stage)) for stage in _STAGES}
        self._continuing = tokenizers.Tokenizer.from_str(json.dumps(description | stages))
        self.stages = {"opening": {stage: description.get(stage) for stage in _STAGES}, "continuing": stages}
        self.marks_start = self.encode(["a"]) != self.encode(["a"], continuing=True)
        sample = self._opening.encode("a")  # shows which special tokens, such as BOS, start every text
        self.start_ids = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]
        self.end_ids = self._find_end_ids()

    def _json(self, name: str) -> dict[str, Any]:
        return parse_json(self.files[name], name) if name in self.files else {}

    def _find_end_ids(self) -> list[int]:
        """Return the EOS id, followed by any other ids that stop generation."""
        token = self._json(_SETTINGS).get("eos_token") or self._json(_SPECIAL_TOKENS).get("eos_token")
        text = token.get("content") if isinstance(token, dict) else token
        own = self._opening.token_to_id(text) if isinstance(text, str) else None
        stops = self._json(_GENERATION).get("eos_token_id")
        listed = [own, *(stops if isinstance(stops, list) else [stops])]
        known = [id for id in listed if isinstance(id, int) and id >= 0 and self._opening.id_to_token(id)]
        if not known:
            raise MastercopyError(f"its {_SETTINGS} names no eos_token of the vocabulary. Add one.")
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

    def read(file: str) -> bytes | None:
        path = model_file(name, file) if file == FILE_NAMES[HUGGING_FACE] else optional_file(name, file)
        return path.read_bytes() if path else None

    try:
        return HuggingFaceVocabulary(read)
    except Exception as error:  # the tokenizers library raises bare Exception
        raise MastercopyError(f"the tokenizer of {name} cannot be read: {error}") from error


def kind_for_gpt2(name: str) -> str:
    """Return the tokenizer type for a GPT-2 model: BPE if its tokenizer is byte-level, else HUGGING_FACE."""
    path = model_file(name, FILE_NAMES[BPE])
    with suppress(Exception):  # `find_vocabulary` reports an unreadable tokenizer later
        return HUGGING_FACE if path and not _is_byte_level(tokenizers.Tokenizer.from_file(str(path))) else BPE
    return BPE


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

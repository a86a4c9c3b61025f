"""The base vocabularies: WordPiece, byte-level BPE, SentencePiece and plain bytes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from mastercopy.errors import MastercopyError
from mastercopy.hub import model_file

BERT, BPE, CHINESE, BYTE = "BertWordPieceTokenizer", "GPT2BPETokenizer", "ChineseSPTokenizer", "ByteTokenizer"
FILE_NAMES = {BERT: "tokenizer.json", BPE: "tokenizer.json", CHINESE: "tokenizer.model"}
DEFAULT_NAMES = {BERT: "bert-base-uncased", BPE: "gpt2", CHINESE: "chinese_sentencepiece/cog-pretrain.model"}
_SAME_VOCABULARY = {"bert-large-uncased": "bert-base-uncased", "roberta-large": "roberta", "roberta-base": "roberta"}
_FOLDER_OF_2021 = Path(".pytorch_pretrained_bert")


class Vocabulary(Protocol):
    data: bytes  # the file that a checkpoint keeps

    def pieces(self) -> list[str]:
        """The string of each id."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class _Bytes:
    data = b""

    def pieces(self) -> list[str]:
        return [chr(byte) for byte in range(256)]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")


class _HuggingFace:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self._tokenizer = tokenizers.Tokenizer.from_buffer(data)

    def pieces(self) -> list[str]:
        ids = self._tokenizer.get_vocab()
        return sorted(ids, key=ids.__getitem__)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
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

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self._model.encode(list(texts))

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.decode(list(ids))


def vocabulary_from(kind: str, data: bytes) -> Vocabulary:
    return _Bytes() if kind == BYTE else _SentencePiece(data) if kind == CHINESE else _HuggingFace(data)


def find_vocabulary(kind: str, name: str | None) -> Vocabulary:
    """`name` is a folder, a Hugging Face model or, for SentencePiece, a file."""
    if kind == BYTE:
        return _Bytes()
    name = name or DEFAULT_NAMES[kind]
    flag = "--tokenizer-path" if kind == CHINESE else "--tokenizer-model-type"
    try:
        data = Path(name).read_bytes() if kind == CHINESE else _bare(_find_tokenizer(kind, name))
        return vocabulary_from(kind, data)
    except Exception as error:  # the tokenizers library raises bare Exception
        raise MastercopyError(f"{flag} {name} gives no vocabulary for {kind}: {error}") from error


def _find_tokenizer(kind: str, name: str) -> tokenizers.Tokenizer:
    files = ["vocab.txt"] if kind == BERT else ["vocab.json", "merges.txt"]
    paths: list[Path | None] = [_FOLDER_OF_2021 / f"{name}-{file}" for file in files]
    if not all(path and path.is_file() for path in paths):
        name = name if Path(name).is_dir() else _SAME_VOCABULARY.get(name, name)
        if whole := model_file(name, "tokenizer.json"):
            tokenizer = tokenizers.Tokenizer.from_file(str(whole))
            if not isinstance(tokenizer.model, models.WordPiece if kind == BERT else models.BPE):
                raise MastercopyError(f"it is {type(tokenizer.model).__name__}. Change --tokenizer-type.")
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


def _bare(tokenizer: tokenizers.Tokenizer) -> bytes:
    """The tokenizer without padding, truncation and its own special strings: ours take their place."""
    is_wordpiece = isinstance(tokenizer.model, models.WordPiece)
    tokenizer.decoder = decoders.WordPiece(cleanup=False) if is_wordpiece else decoders.ByteLevel()
    described = json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None, "post_processor": None}
    described["added_tokens"] = [
        t for t in described["added_tokens"] if t["content"] not in described["model"]["vocab"]
    ]
    return json.dumps(described, ensure_ascii=False, separators=(",", ":")).encode()

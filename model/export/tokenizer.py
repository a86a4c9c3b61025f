"""Exporting a tokenizer for Transformers, so that a text gets the same ids there as in training."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from data_utils.tokenizer import FOLDED_QUOTES, Tokenizer
from data_utils.vocabularies import BYTE, CHINESE, HUGGING_FACE
from mastercopy import CheckpointError
from mastercopy.formats.exports.tensors import write_json

FIRST, SECOND = -1, -2  # placeholder ids for the first and second text in a `Frame`
_ROLES = {"eos": "eos_token", "ENC": "cls_token", "sep": "sep_token", "MASK": "mask_token", "unk": "unk_token"}
_SPACE = "\u2581"  # SentencePiece's symbol for a space

Frame = Sequence[tuple[int, int]]  # the tokens of a model's input, each with its token type


class Template(NamedTuple):
    """The special tokens that the tokenizer puts around a single text, and around a pair of texts."""

    single: Frame
    pair: Frame
    has_token_types: bool = False
    drops_blank_text: bool = False  # whether a text of only white space gets no tokens


def write_tokenizer(
    ours: Tokenizer, folder: Path, max_length: int, template: Template | None, folds_quotes: bool
) -> None:
    """Write the tokenizer's files. A Hugging Face tokenizer is copied unchanged, unless a `template` is given."""
    is_unchanged = ours.spec.type == HUGGING_FACE and template is None
    if is_unchanged or ours.spec.type == CHINESE:
        for name, data in ours.files().items():
            (folder / name).write_bytes(data)
    if is_unchanged:
        return
    theirs = _with_commands(ours)
    if template:
        theirs.post_processor = _post_processor(theirs, template)
        steps = [normalizers.Replace(*pair) for pair in FOLDED_QUOTES.items() if folds_quotes]
        steps += [normalizers.Replace(Regex(r"\A\s+\z"), "")] if template.drops_blank_text else []
        steps += [theirs.normalizer] if theirs.normalizer is not None else []
        theirs.normalizer = normalizers.Sequence(steps) if steps else None
    theirs.save(str(folder / "tokenizer.json"))

    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": max_length}
    settings |= {role: theirs.id_to_token(ours[name]) for name, role in _ROLES.items() if name in ours.commands}
    settings["bos_token"] = theirs.id_to_token([*ours.start_ids, ours["eos"]][0])
    settings["pad_token"] = "<pad>" if ours.has_robertas_vocabulary else settings["eos_token"]
    token_types = ["token_type_ids"] if template and template.has_token_types else []
    settings["model_input_names"] = ["input_ids", *token_types, "attention_mask"]
    write_json(folder / "tokenizer_config.json", settings)


def _with_commands(ours: Tokenizer) -> tokenizers.Tokenizer:
    """Build a Hugging Face tokenizer from the base vocabulary and the special tokens, keeping their ids and text."""
    if ours.spec.type == CHINESE:
        theirs = _from_sentencepiece(ours.vocabulary.data)
    elif ours.spec.type == BYTE:
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        theirs = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        theirs.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    else:
        theirs = tokenizers.Tokenizer.from_buffer(ours.vocabulary.data)
    description = json.loads(theirs.to_str()) | {"padding": None, "truncation": None}
    for id, string in ours.command_strings.items():
        if id < len(ours.pieces) and ours.pieces[id] != string:
            description["model"]["vocab"][string] = description["model"]["vocab"].pop(ours.pieces[id])
    theirs = tokenizers.Tokenizer.from_str(json.dumps(description))
    unused = {id: f"[UNUSED{id}]" for id in range(len(ours.pieces), ours.min_vocab_size)}
    for id, string in sorted((unused | ours.command_strings).items()):
        theirs.add_special_tokens([AddedToken(string, lstrip=string in ours.strips_space, normalized=False)])
        if theirs.token_to_id(string) != id:
            problem = f"the vocabulary already has {string}, so Transformers' tokenizer cannot give it the id {id}"
            raise CheckpointError(f"{problem}. Use --format safetensors.")
    return theirs


def _post_processor(theirs: tokenizers.Tokenizer, template: Template) -> processors.TemplateProcessing:
    # Template syntax cannot express every token's text, so tokens are named by their ids.
    names = {FIRST: "$A", SECOND: "$B"}
    frames = template.single, template.pair
    single, pair = ([f"{names.get(token, f'id{token}')}:{kind}" for token, kind in frame] for frame in frames)
    special = sorted({token for frame in frames for token, _ in frame} - names.keys())
    tokens = [{"id": f"id{token}", "ids": [token], "tokens": [theirs.id_to_token(token)]} for token in special]
    return processors.TemplateProcessing(single, pair, tokens)


def _from_sentencepiece(data: bytes) -> tokenizers.Tokenizer:
    """Convert a SentencePiece model, so that loading the export does not need that package."""
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
    training, normalizing = proto.trainer_spec, proto.normalizer_spec
    ids = {each.piece: id for id, each in enumerate(proto.pieces)}
    if training.model_type == training.BPE:
        # SentencePiece merges any two pieces whose concatenation is a piece, highest score first.
        ranked = sorted((each for each in proto.pieces if each.type == each.NORMAL), key=lambda each: -each.score)
        halves = ((each.piece[:cut], each.piece[cut:]) for each in ranked for cut in range(1, len(each.piece)))
        merges = [(left, right) for left, right in halves if left in ids and right in ids]
        unknown = {"unk_token": proto.pieces[training.unk_id].piece, "byte_fallback": training.byte_fallback}
        model: Any = models.BPE(ids, merges, fuse_unk=True, ignore_merges=True, **unknown)
    else:
        scored = [(each.piece, each.score) for each in proto.pieces]
        model = models.Unigram(scored, training.unk_id, training.byte_fallback)
    tokenizer = tokenizers.Tokenizer(model)
    table = normalizing.precompiled_charsmap
    steps: list[Any] = [normalizers.Precompiled(table)] if table else []
    if normalizing.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
    steps += [normalizers.Prepend(" ")] if normalizing.add_dummy_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    whole = [each.piece for each in proto.pieces if each.type == each.USER_DEFINED]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(piece, "isolated") for piece in whole])
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(_SPACE)])
    return tokenizer

"""Exporting a tokenizer for Transformers, so that a text gets the same ids there as in training."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from data_utils.huggingface_tokenizer import GENERATION, SETTINGS, SPECIAL_TOKENS, TOKENIZER
from data_utils.tokenizer import FOLDED_QUOTES, Tokenizer
from data_utils.vocabularies import BYTE, CHINESE, FIRST, SECOND, Frame
from mastercopy import CheckpointError
from mastercopy.formats.exports.tensors import write_json
from mastercopy.runtime.pretrained import without_pointers

_ROLES = {"eos": "eos_token", "ENC": "cls_token", "sep": "sep_token", "MASK": "mask_token", "unk": "unk_token"}
_SPACE = "\u2581"  # SentencePiece's symbol for a space
# With these settings, Transformers would not take tokenizer.json as it stands.
_OVERRIDING = ("add_bos_token", "add_eos_token", "split_special_tokens", "fix_mistral_regex", "max_length", "stride")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


class Template(NamedTuple):
    """The special tokens that the tokenizer puts around a single text, and around a pair of texts."""

    single: Frame
    pair: Frame
    has_token_types: bool = False
    is_own: bool = False  # whether the model's own tokenizer already does this


def write_tokenizer(
    ours: Tokenizer, folder: Path, max_length: int, template: Template | None, folds_quotes: bool
) -> None:
    """Write every file that the tokenizer came with, such that its tokenizer.json alone decides the ids."""
    for name, data in ours.files().items():
        if name != GENERATION:
            (folder / name).write_bytes(data)
    theirs = _with_commands(ours)
    own = ours.own_vocabulary
    settings = _portable(own.settings, theirs) if own else {}
    if template and not template.is_own:
        theirs.post_processor = _post_processor(theirs, template)
    if not own or (template and not template.is_own):
        settings |= _roles(ours, theirs, has_token_types=bool(template and template.has_token_types))
    if template:
        settings |= {"padding_side": "right", "truncation_side": "right"}
    replaced = (FOLDED_QUOTES if folds_quotes else {}) | _second_spellings(ours)
    if replaced:
        steps = [normalizers.Replace(*pair) for pair in replaced.items()]
        theirs.normalizer = normalizers.Sequence(steps + ([] if theirs.normalizer is None else [theirs.normalizer]))
    theirs.save(str(folder / TOKENIZER))
    added = {token.pop("id"): token for token in json.loads(theirs.to_str())["added_tokens"]}
    if (folder / SPECIAL_TOKENS).exists():
        write_json(folder / SPECIAL_TOKENS, {key: each for key, each in settings.items() if key.endswith("_token")})
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": max_length}
    write_json(folder / SETTINGS, settings | {"added_tokens_decoder": added})


def _portable(settings: dict[str, Any], theirs: tokenizers.Tokenizer) -> dict[str, Any]:
    """Return a tokenizer's settings without pointers, and without anything that would add a token or change an id."""
    added = {token.content for token in theirs.get_added_tokens_decoder().values()}

    def text_of(token: Any) -> str | None:
        text = token.get("content") if isinstance(token, dict) else token
        return text if isinstance(text, str) and text in added else None

    kept = {key: value for key, value in without_pointers(settings).items() if key not in _OVERRIDING}
    # Transformers 4 takes a list of tokens only under the first of these names.
    listed = [token for key in _TOKEN_LISTS if isinstance(kept.get(key), list) for token in kept.pop(key)]
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if key in kept:
            kept[key] = {role: text for role, token in kept[key].items() if (text := text_of(token))}
    roles = {key: text_of(kept.pop(key)) for key in list(kept) if key.endswith("_token")}
    lists = {_TOKEN_LISTS[0]: list(filter(None, map(text_of, listed)))}
    return kept | {key: value for key, value in (roles | lists).items() if value}


def _roles(ours: Tokenizer, theirs: tokenizers.Tokenizer, has_token_types: bool) -> dict[str, Any]:
    roles: dict[str, Any] = {
        role: theirs.id_to_token(ours[name]) for name, role in _ROLES.items() if name in ours.commands
    }
    roles["bos_token"] = theirs.id_to_token([*ours.start_ids, ours["eos"]][0])
    roles["pad_token"] = roles["eos_token"]  # Transformers would make a token of any other in a text
    return roles | {"model_input_names": ["input_ids", *["token_type_ids"] * has_token_types, "attention_mask"]}


def _second_spellings(ours: Tokenizer) -> dict[str, str]:
    """Map a special token's other text to its exported one. In RoBERTa's vocabulary, `<|endoftext|>` is `[SEP]`."""
    spellings = ours.command_ids.items() if ours.has_robertas_vocabulary else ()
    return {text: ours.command_strings[id] for text, id in spellings if text != ours.command_strings[id]}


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
        is_respelt = string in _second_spellings(ours).values()  # it is then found after the normalizer has run
        theirs.add_special_tokens([AddedToken(string, lstrip=string in ours.strips_space, normalized=is_respelt)])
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

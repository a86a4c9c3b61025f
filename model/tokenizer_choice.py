"""Choosing a run's tokenizer, and the size of its word tables, from its checkpoint and flags."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from arguments import Settings, flag_name
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import (
    BPE,
    CHINESE,
    HUGGING_FACE,
    HuggingFaceVocabulary,
    find_vocabulary,
    stored_vocabulary,
)
from mastercopy.checkpoint.source import Source
from mastercopy.errors import MastercopyError, some_of
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from model.backbone import ModelConfig


def contradiction(args: Settings, name: str, source: Source, recorded: Any) -> MastercopyError:
    value = getattr(args, name)
    value = " ".join(value) if isinstance(value, tuple) else value
    given = flag_name(name) if value is True else f"{flag_name(name)} {value}"
    problem = f"{given} contradicts {source.location}, which has {recorded}"
    return MastercopyError(f"{problem}. Leave the flag out: the checkpoint records it.")


def choose_tokenizer(args: Settings, config: ModelConfig, source: Source | None, is_continued: bool) -> Tokenizer:
    """Return the tokenizer that `source` records, or else the flags' one, with the tokens of --add-tokens."""
    tokenizer = _tokenizer(args, config.block_lm, source)
    own = None if tokenizer.spec.block_lm else tokenizer.own_vocabulary
    if own is None:
        if args.add_tokens:
            problem = f"--add-tokens needs a {HUGGING_FACE}, and no GLM: the ids after this vocabulary's are taken"
            raise MastercopyError(f"{problem}. Leave the flag out.")
        return tokenizer
    if not all(map(str.strip, args.add_tokens)):
        raise MastercopyError("--add-tokens has a blank token. Is a shell variable unset?")
    has_own_table = source and RunRecord.of(source).tokenizer
    fitted = fitted_vocabulary(own, config.vocab_size if has_own_table else len(tokenizer.pieces), args.add_tokens)
    if fitted is own:
        return tokenizer
    if source and is_continued and args.add_tokens:
        raise contradiction(args, "add_tokens", source, "other tokens")
    if dropped := [text for text in own.added_tokens.values() if text not in fitted.added_tokens.values()]:
        problem = f"the model has no row for its tokenizer's {some_of(dropped, 3)}, which is read as plain text"
        ranks.log(f"Notice: {problem}. --add-tokens adds a row.")
    return Tokenizer(tokenizer.spec, fitted)


def fitted_vocabulary(vocabulary: HuggingFaceVocabulary, rows: int, added: Sequence[str]) -> HuggingFaceVocabulary:
    """Drop the tokens that a word table of `rows` rows lacks, and then add the tokens in `added`."""
    if max(vocabulary.added_tokens, default=0) >= rows:
        vocabulary = vocabulary.within(rows)
    return vocabulary.with_tokens(added) if added else vocabulary


def _tokenizer(args: Settings, block_lm: bool, source: Source | None) -> Tokenizer:
    vocabulary = args.tokenizer_model_type
    if args.tokenizer_type == CHINESE:
        has_file = "tokenizer_path" in args.explicit or Path(args.tokenizer_path).exists()
        vocabulary = args.tokenizer_path if has_file else None
    spec = TokenizerSpec(args.tokenizer_type, vocabulary)
    if args.program and not (source or block_lm or vocabulary or args.is_set("tokenizer_type")):
        spec = TokenizerSpec(BPE)  # BERT's tokenizer would lose case, accents and spacing
    if block_lm:
        spec = replace(spec, block_lm=True, task_mask=args.task_mask, fix_command_token=args.fix_command_token)
        spec = replace(spec, block_mask=args.block_mask_prob > 0)
    record = RunRecord.of(source) if source else RunRecord()
    if source and record.tokenizer:
        return _recorded_tokenizer(args, spec, TokenizerSpec(**record.tokenizer), source)
    if record.usual_tokenizer and "tokenizer_type" not in args.explicit:
        usual = record.usual_tokenizer
        named = None if args.pretrained_bert else vocabulary
        spec = replace(spec, type=BPE if block_lm else usual["type"], vocabulary=named or usual["vocabulary"])
    if source is None:
        spec = _with_distinct_ids(args, spec)
    return Tokenizer(spec, find_vocabulary(spec.type, spec.vocabulary))


def _with_distinct_ids(args: Settings, spec: TokenizerSpec) -> TokenizerSpec:
    """Give a new Chinese GLM the ids of --fix-command-token. Without that flag, two tokens share an id."""
    # Keep the old ids for a user's script, which may load 2021 weights after building the model.
    is_open = args.program and spec.type == CHINESE and spec.block_lm and not args.is_set("fix_command_token")
    return replace(spec, fix_command_token=True) if is_open else spec


def _recorded_tokenizer(args: Settings, asked: TokenizerSpec, spec: TokenizerSpec, source: Source) -> Tokenizer:
    """Build the source's recorded tokenizer from `spec`, adding any special tokens that `asked` requests."""
    vocabulary = stored_vocabulary(spec.type, source.attachment) or find_vocabulary(spec.type, spec.vocabulary)
    own = vocabulary if isinstance(vocabulary, HuggingFaceVocabulary) else None
    if "tokenizer_type" in args.explicit and asked.type not in (spec.type, own and own.kind):
        raise contradiction(args, "tokenizer_type", source, spec.type)
    # With --pretrained-bert, --tokenizer-model-type names the model.
    names_another = asked.vocabulary not in (None, spec.vocabulary) and not args.pretrained_bert
    is_given = not args.explicit.isdisjoint(("tokenizer_model_type", "tokenizer_path", "tokenizer_type"))
    if names_another and is_given:
        named = find_vocabulary(spec.type, asked.vocabulary).pieces()
        if named != [piece for piece in vocabulary.pieces() if piece not in args.add_tokens or piece in named]:
            name = "tokenizer_path" if spec.type == CHINESE else "tokenizer_model_type"
            raise contradiction(args, name, source, "another vocabulary")
    if own and asked.block_lm and not spec.block_lm and (plain := own.as_gpt2s()):
        spec, vocabulary = replace(spec, type=BPE), plain  # a GPT-2 becomes a GLM with the 2021 code's tokenizer
    if not spec.block_lm:
        as_asked = replace(asked, type=spec.type, vocabulary=spec.vocabulary)
        return Tokenizer(_with_distinct_ids(args, as_asked), vocabulary)
    if asked.task_mask and not spec.task_mask:
        raise contradiction(args, "task_mask", source, "been trained without it")
    if asked.fix_command_token and not spec.fix_command_token:
        raise contradiction(args, "fix_command_token", source, "been trained without it")
    return Tokenizer(replace(spec, block_mask=spec.block_mask or asked.block_mask), vocabulary)


def vocabulary_rows(args: Settings, config: ModelConfig, source: Source | None, tokenizer: Tokenizer | None) -> int:
    """Return the embedding table's row count. Raise if a loaded table does not fit the tokenizer."""
    rows = config.vocab_size
    if tokenizer is None:
        return args.vocab_size if "vocab_size" in args.explicit else rows
    multiple = args.make_vocab_size_divisible_by
    padded = -(-tokenizer.min_vocab_size // multiple) * multiple
    if source is None:
        return padded
    record = RunRecord.of(source)
    may_grow = record.tokenizer or config.block_lm != (record.model or {})["block_lm"]
    least = (len(tokenizer.pieces) if may_grow else tokenizer.min_vocab_size) - len(args.add_tokens)
    if rows < least or (rows > padded and not record.tokenizer):
        tokens = f"{tokenizer.spec.type} has {tokenizer.num_tokens} tokens"
        remedy = "Give the --tokenizer-type and --tokenizer-model-type that it was trained with"
        raise MastercopyError(f"{source.location} has {rows} word rows, but {tokens}. {remedy}.")
    return max(rows, tokenizer.min_vocab_size)

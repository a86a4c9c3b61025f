"""The model's shape and tokenizer: what the checkpoint records, completed by the flags and checked against them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from arguments import FINETUNE, Settings
from arguments.checks import check
from arguments.settings import flag_name
from data_utils.tokenizer import Tokenizer, TokenizerSpec
from data_utils.vocabularies import CHINESE, FILE_NAMES, Vocabulary, find_vocabulary, vocabulary_from
from mastercopy import ranks
from mastercopy.errors import MastercopyError
from mastercopy.sources.base import Source
from model import ModelConfig
from training.origin import Origin

_SIZES = ("num_layers", "hidden_size", "num_attention_heads")


@dataclass(frozen=True)
class Blueprint:
    args: Settings  # with the model's flags brought up to date
    config: ModelConfig
    tokenizer: Tokenizer | None

    @property
    def needed_tokenizer(self) -> Tokenizer:
        assert self.tokenizer is not None
        return self.tokenizer

    def with_head(self, num_classes: int | None) -> "Blueprint":
        return replace(self, config=replace(self.config, num_classes=num_classes))

    def with_fitting_length(self) -> "Blueprint":
        """The default length gives way to a short position table. A length that was asked for does not."""
        args = self.args
        if args.seq_length > args.max_position_embeddings and "seq_length" in args.explicit:
            raise MastercopyError(
                f"--seq-length {args.seq_length} is more than the model's {args.max_position_embeddings} positions. "
                "Lower it, or raise --max-position-embeddings."
            )
        args = replace(args, seq_length=min(args.seq_length, args.max_position_embeddings))
        check(args)
        return replace(self, args=args)


def settle(args: Settings, origin: Origin, needs_tokenizer: bool = True) -> Blueprint:
    """Without `needs_tokenizer`, a model whose source names none gets none, and `--vocab-size` rows."""
    sources = [source for source in (origin.loaded, origin.pretrained) if source]
    source = next((each for each in sources if "vocab_size" in each.record.get("model", {})), None)
    recorded = source.record["model"] if source else {}
    with ranks.all_or_fail():
        if source:
            args = _with_recorded_shape(args, source, origin.continues and source is origin.loaded)
        names_one = source is not None and "tokenizer" in source.record
        tokenizer = _tokenizer(args, source) if needs_tokenizer or names_one else None
        rows = _vocabulary_rows(args, source, tokenizer)
        config = ModelConfig(
            args.num_layers,
            args.hidden_size,
            args.num_attention_heads,
            args.max_position_embeddings,
            rows,
            args.block_lm,
            encoder=recorded.get("encoder"),
        )
        _check(args, config)
    if tokenizer:
        spec = tokenizer.spec
        args = replace(
            args, tokenizer_type=spec.type, task_mask=spec.task_mask, fix_command_token=spec.fix_command_token
        )
    return Blueprint(replace(args, vocab_size=rows, pretrained_bert=config.encoder is not None), config, tokenizer)


def _contradiction(args: Settings, name: str, source: Source, recorded: Any) -> MastercopyError:
    value = getattr(args, name)
    given = flag_name(name) if value is True else f"{flag_name(name)} {value}"
    return MastercopyError(
        f"{given} contradicts {source.location}, which has {recorded}. Leave the flag out: the checkpoint records it."
    )


def _with_recorded_shape(args: Settings, source: Source, exactly: bool) -> Settings:
    recorded = source.record["model"]
    for name in _SIZES:
        if name not in recorded and name not in args.explicit:
            raise MastercopyError(f"{source.location} does not record {flag_name(name)}. Give that flag.")
        if name in args.explicit and getattr(args, name) != recorded.get(name, getattr(args, name)):
            raise _contradiction(args, name, source, recorded[name])
    positions = recorded["max_position_embeddings"]
    is_encoder = bool(recorded.get("encoder"))
    if "max_position_embeddings" in args.explicit and args.max_position_embeddings > positions:
        if exactly or is_encoder:
            raise MastercopyError(
                f"--max-position-embeddings {args.max_position_embeddings} is more than the {positions} of "
                f"{source.location}. Only a GPT-2 or GLM given to --load-pretrained can grow."
            )
        positions = args.max_position_embeddings
    if args.block_lm and not recorded["block_lm"] and (exactly or is_encoder):
        raise _contradiction(args, "block_lm", source, "no blank infilling")
    if args.pretrained_bert and not is_encoder:
        raise _contradiction(args, "pretrained_bert", source, "a GPT-2 or GLM")
    if source.record.get("attend_padding") and args.program == FINETUNE and not args.attend_padding:
        ranks.log(f"Notice: {source.location} was trained with --attend-padding, so seq2seq here follows it.")
        padded_to = args.src_seq_length or source.record["flags"]["src_seq_length"]
        args = replace(args, attend_padding=True, src_seq_length=padded_to)
    sizes = {name: recorded[name] for name in _SIZES if name in recorded}
    return replace(args, **sizes, max_position_embeddings=positions, block_lm=args.block_lm or recorded["block_lm"])


def _vocabulary_name(args: Settings) -> str | None:
    if args.tokenizer_type != CHINESE:
        return args.tokenizer_model_type
    return args.tokenizer_path if "tokenizer_path" in args.explicit or Path(args.tokenizer_path).exists() else None


def _tokenizer(args: Settings, source: Source | None) -> Tokenizer:
    record = source.record if source else {}
    glm = args.block_lm
    spec = TokenizerSpec(
        args.tokenizer_type,
        _vocabulary_name(args),
        glm,
        glm and args.task_mask,
        glm and args.block_mask_prob > 0,
        glm and args.fix_command_token,
    )
    if source and "tokenizer" in record:
        return _recorded_tokenizer(args, spec, source)
    if "usual_tokenizer" in record and "tokenizer_type" not in args.explicit:
        spec = replace(spec, **record["usual_tokenizer"])
    if spec.type == CHINESE and spec.task_mask and not spec.fix_command_token and source is None:
        ranks.warn("without --fix-command-token, [gMASK] and the end of a span share an id. Add it for a new model.")
    return Tokenizer(spec, find_vocabulary(spec.type, spec.vocabulary))


def _recorded_tokenizer(args: Settings, asked: TokenizerSpec, source: Source) -> Tokenizer:
    spec = TokenizerSpec(**source.record["tokenizer"])
    if "tokenizer_type" in args.explicit and asked.type != spec.type:
        raise _contradiction(args, "tokenizer_type", source, spec.type)
    stored = source.attachment(FILE_NAMES.get(spec.type, ""))
    vocabulary: Vocabulary = (
        vocabulary_from(spec.type, stored) if stored else find_vocabulary(spec.type, spec.vocabulary)
    )
    names_another = (
        asked.vocabulary not in (None, spec.vocabulary) and not args.pretrained_bert
    )  # there it is the model
    if names_another and find_vocabulary(spec.type, asked.vocabulary).pieces() != vocabulary.pieces():
        name = "tokenizer_path" if spec.type == CHINESE else "tokenizer_model_type"
        raise _contradiction(args, name, source, "another vocabulary")
    if not spec.block_lm:
        return Tokenizer(replace(asked, type=spec.type, vocabulary=spec.vocabulary), vocabulary)
    for name in ("task_mask", "fix_command_token"):
        if getattr(asked, name) and not getattr(spec, name):
            raise _contradiction(args, name, source, "been trained without it")
    return Tokenizer(replace(spec, block_mask=spec.block_mask or asked.block_mask), vocabulary)


def _vocabulary_rows(args: Settings, source: Source | None, tokenizer: Tokenizer | None) -> int:
    if tokenizer is None:
        return source.record["model"]["vocab_size"] if source and "vocab_size" not in args.explicit else args.vocab_size
    multiple = args.make_vocab_size_divisible_by
    padded = -(-tokenizer.rows_needed // multiple) * multiple
    if source is None:
        return padded
    rows = source.record["model"]["vocab_size"]
    may_grow = "tokenizer" in source.record or args.block_lm != source.record["model"]["block_lm"]
    least = len(tokenizer.pieces) if may_grow else tokenizer.rows_needed
    if rows < least or (rows > padded and "tokenizer" not in source.record):
        raise MastercopyError(
            f"{source.location} has {rows} word rows, but {tokenizer.spec.type} has {tokenizer.num_tokens} tokens. "
            "Give the --tokenizer-type and --tokenizer-model-type that it was trained with."
        )
    return max(rows, tokenizer.rows_needed)


def _check(args: Settings, config: ModelConfig) -> None:
    heads = config.num_attention_heads
    if config.hidden_size % heads:
        fitting = min(
            (n for n in range(1, config.hidden_size + 1) if config.hidden_size % n == 0), key=lambda n: abs(n - heads)
        )
        raise MastercopyError(
            f"--hidden-size {config.hidden_size} does not divide over --num-attention-heads {heads}. "
            f"Try {fitting} heads."
        )
    if heads % args.model_parallel_size:
        raise MastercopyError(
            f"{heads} attention heads do not divide over --model-parallel-size {args.model_parallel_size}. "
            "Choose a divisor."
        )
    if config.encoder and args.attention_scale != 1:
        ranks.log("Notice: --attention-scale has no effect on a BERT or RoBERTa.")
    if config.encoder and args.model_parallel_size > 1:
        raise MastercopyError("a BERT or RoBERTa cannot be split by --model-parallel-size. Use --zero-stage.")
    if (args.tune_prefix_layers or 0) > config.num_layers:
        raise MastercopyError(f"--tune-prefix-layers is more than the model's {config.num_layers} layers.")

"""Choosing a run's model config and tokenizer from its checkpoint and flags, and rejecting conflicts.

Only this module, `tokenizer_choice` and the model families read the architecture and tokenizer flags.
Everything else asks the `ModelSpec`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from arguments import FINETUNE, PRETRAIN, RUNS_TASK, Fact, Settings, flag_name, report_lack
from arguments.parser import with_values
from arguments.settings import MUON
from data_utils.tokenizer import Tokenizer
from mastercopy.checkpoint.source import Source
from mastercopy.errors import MastercopyError
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from model.backbone import LoraConfig, ModelConfig, PromptConfig, RunOptions
from model.chat_tokenizer import chat_tokenizer
from model.family import Family
from model.framing import Framing
from model.registry import FAMILIES, config_from_record, family_of
from model.tokenizer_choice import choose_tokenizer, contradiction, vocabulary_rows
from model.tuning.resolving import resolve_lora, resolve_prompt

_MUON_RATE = 0.1  # at a width of 1. It moves each singular value by 0.02, as the rate of Muon's authors does


@dataclass(frozen=True)
class ModelSpec:
    """A run's model config and tokenizer, plus the input settings that may come from its checkpoint."""

    config: ModelConfig
    optional_tokenizer: Tokenizer | None  # None if a user's script supplies its own tokenizer
    seq_length: int
    attend_padding: bool = False
    src_seq_length: int | None = None
    fold_quotes: bool = False

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.optional_tokenizer is not None
        return self.optional_tokenizer

    @cached_property
    def framing(self) -> Framing:
        return self.family.framing(self.tokenizer)

    def with_head(self, num_classes: int | None) -> "ModelSpec":
        return replace(self, config=replace(self.config, num_classes=num_classes))

    def with_prompt(self, prompt: PromptConfig | None) -> "ModelSpec":
        return replace(self, config=replace(self.config, prompt=prompt))

    def room_beside(self, length: int) -> int:
        """Return how many positions remain for the output after a prompt of `length` tokens, or vice versa."""
        return self.config.max_position_embeddings - self.framing.shared_positions(length)

    def run_options(self, args: Settings) -> RunOptions:
        dropouts = self._dropouts(args)
        return RunOptions(
            hidden_dropout=dropouts["hidden_dropout"],
            attention_dropout=dropouts["attention_dropout"],
            output_dropout=dropouts.get("output_dropout", args.output_dropout),
            attention_scale=args.attention_scale,
            layers_per_checkpoint=args.checkpoint_num_layers if args.checkpoint_activations else 0,
            compiled=args.compile,
            lora_dropout=args.lora_dropout,
        )

    def _dropouts(self, args: Settings) -> dict[str, float]:
        given = {"hidden_dropout": args.hidden_dropout, "attention_dropout": args.attention_dropout}
        defaults = self.family.default_dropouts(self.config)
        return given | {name: value for name, value in defaults.items() if not args.is_set(name)}

    def require_language_model(self, purpose: str) -> None:
        """Raise if the model is an encoder. `purpose` names the feature that needs a language model."""
        if self.family.is_encoder:
            raise MastercopyError(f"{purpose} needs a language model. This one is an encoder, which reads both ways.")

    def flag_values(self, args: Settings) -> dict[str, Any]:
        """Return every flag's value as the run uses it, for its logs and checkpoints."""
        config, tokens = self.config, self.tokenizer.spec
        values = args.flag_values() | {"num_layers": config.num_layers, "hidden_size": config.hidden_size}
        values |= {"num_attention_heads": config.num_attention_heads, "vocab_size": config.vocab_size}
        values |= {"max_position_embeddings": config.max_position_embeddings, "block_lm": config.block_lm}
        values |= {"seq_length": self.seq_length, "src_seq_length": self.src_seq_length}
        values |= {"attend_padding": self.attend_padding, "fold_quotes": self.fold_quotes}
        values |= {"task_mask": tokens.task_mask, "fix_command_token": tokens.fix_command_token}
        values |= self.family.flag_values(config) | self._dropouts(args) | _tuning_flags(config)
        values["continuous_prompt"] = args.continuous_prompt  # P-tuning's other flags need this flag
        values["model_family"] = self.family.flag_value or args.model_family
        return values | {"tokenizer_type": tokens.type, "pretrained_bert": self.family.is_encoder}


def with_new_models_rate(args: Settings) -> Settings:
    """Give Muon its default rate for training from random weights.

    Its steps grow with the root of the width, so this rate changes a matrix's singular values alike at any width.
    """
    if args.optimizer != MUON or args.is_set("lr"):
        return args
    return with_values(args, {"lr": float(f"{_MUON_RATE / args.hidden_size**0.5:.2g}")})


def resolve_model_spec(
    args: Settings, sources: Sequence[Source] = (), continued: Source | None = None, needs_tokenizer: bool = True
) -> ModelSpec:
    """Resolve the model from the last source that records a config, or else the flags. Every rank must call this.

    Flags may not change the architecture of `continued`, the resumed checkpoint. Without `needs_tokenizer`,
    a source that records no tokenizer gets none, and `--vocab-size` sizes the embedding table.
    """
    source = next((each for each in reversed(sources) if "vocab_size" in (RunRecord.of(each).model or {})), None)
    record = RunRecord.of(source) if source else RunRecord()
    with ranks.all_or_fail():
        if source:
            config = _recorded_config(args, source, record.model or {}, may_change=source is not continued)
        else:
            config = _new_config(args, sources)
        config = replace(config, lora=resolve_lora(args, family_of(config), config))
        is_continued = source is not None and source is continued
        if source and is_continued:
            check_same_tuning(args, config, source)
        config = replace(config, prompt=resolve_prompt(args, config.prompt, is_continued))
        tokenizer = None
        if needs_tokenizer or record.tokenizer:
            tokenizer = choose_tokenizer(args, config, source, is_continued)
        config = replace(config, vocab_size=vocabulary_rows(args, config, source, tokenizer))
        untrained = list(map(tokenizer.pieces.index, args.add_tokens)) if tokenizer else []
        if tokenizer and args.is_chat:
            ModelSpec(config, tokenizer, 0).require_language_model("a chat")
            tokenizer, chat_tokens = chat_tokenizer(args, tokenizer, config, source if is_continued else None)
            config = replace(config, vocab_size=max(config.vocab_size, tokenizer.min_vocab_size))
            untrained += chat_tokens if args.program == FINETUNE and not args.only_scores else []
        if config.lora and untrained:
            config = replace(config, lora=replace(config.lora, tokens=tuple(sorted({*config.lora.tokens, *untrained}))))
        _check(args, config)
    _report_unused_flags(args, config, [RunRecord.of(each) for each in sources])
    attends, source_length = _padding(args, record)
    folds = args.fold_quotes if args.is_set("fold_quotes") else record.flags.get("fold_quotes", record.from_2021)
    return ModelSpec(config, tokenizer, _seq_length(args, config), attends, source_length, bool(folds))


def _seq_length(args: Settings, config: ModelConfig) -> int:
    """Return the maximum sample length. Samples are not padded, so a task defaults to the model's full context."""
    is_free = args.program in RUNS_TASK
    is_free |= args.program == PRETRAIN and "max_position_embeddings" in args.explicit  # train every position
    if is_free and not args.is_set("seq_length"):
        return config.max_position_embeddings
    return min(args.seq_length, config.max_position_embeddings)


def _padding(args: Settings, record: RunRecord) -> tuple[bool, int | None]:
    """Return `attend_padding` and `src_seq_length`. A model that was trained on padding must still get it."""
    if args.program not in RUNS_TASK or args.is_set("attend_padding"):
        return args.attend_padding, args.src_seq_length
    if record.attend_padding:
        return True, args.src_seq_length or record.flags["src_seq_length"]
    return bool(record.from_2021 and (args.program != FINETUNE or args.only_scores)), args.src_seq_length


def _report_unused_flags(args: Settings, config: ModelConfig, records: Sequence[RunRecord]) -> None:
    """Report the architecture flags that have no effect because the loaded checkpoints decide those settings."""
    if not args.program:  # a user's script may read these flags itself
        return
    positions = config.max_position_embeddings
    if args.max_position_embeddings < positions:
        report_lack(args, Fact.ENOUGH_POSITIONS, positions)
    keeps_positions = all((record.model or {}).get("max_position_embeddings") == positions for record in records)
    if keeps_positions and "position_init" in family_of(config).own_flags:
        report_lack(args, Fact.ADDED_POSITIONS)
    if records and config.vocab_size % args.make_vocab_size_divisible_by:
        report_lack(args, Fact.NEW_WORD_TABLE)


def _new_config(args: Settings, sources: Sequence[Source]) -> ModelConfig:
    needs_training = args.program == FINETUNE or (args.program == PRETRAIN and args.lora_rank)
    if needs_training and not sources and args.explicit.isdisjoint(("num_layers", "hidden_size")):
        remedy = "Give a checkpoint or a Hugging Face model, or --num-layers and --hidden-size for a random one"
        raise MastercopyError(f"--load-pretrained is missing. {remedy}.")
    family = next(each for each in FAMILIES.values() if each.flag_value == args.model_family)
    if args.block_lm and not family.can_fill_blanks:
        raise MastercopyError(f"--block-lm makes a GLM, and a {family.name} reads left to right. Drop one flag.")
    return family.new_config(args, _config_of_flags(args))


def _config_of_flags(args: Settings) -> ModelConfig:
    sizes = args.num_layers, args.hidden_size, args.num_attention_heads
    return ModelConfig(*sizes, args.max_position_embeddings, args.vocab_size, args.block_lm)


def _recorded_config(args: Settings, source: Source, recorded: dict[str, Any], may_change: bool) -> ModelConfig:
    """Return the checkpoint's model config. With `may_change`, flags can add positions and blank infilling."""
    family = family_of(recorded)
    sizes = {"num_layers": args.num_layers, "hidden_size": args.hidden_size}
    for name, given in (sizes | {"num_attention_heads": args.num_attention_heads}).items():
        if name not in recorded and name not in args.explicit:
            raise MastercopyError(f"{source.location} does not record {flag_name(name)}. Give that flag.")
        if name in args.explicit and given != recorded.get(name, given):
            raise contradiction(args, name, source, recorded[name])
    if args.block_lm and not recorded["block_lm"] and not (may_change and family.can_fill_blanks):
        raise contradiction(args, "block_lm", source, "no blank infilling")
    if args.pretrained_bert and not family.is_encoder:
        raise contradiction(args, "pretrained_bert", source, f"a {family.name}")
    if "model_family" in args.explicit and args.model_family != family.flag_value:
        raise contradiction(args, "model_family", source, f"a {family.name}")
    config = config_from_record(_config_of_flags(args).record() | recorded)
    config = replace(config, block_lm=args.block_lm or recorded["block_lm"], num_classes=None)
    for name, value in family.flag_values(config).items():
        if name in args.explicit and getattr(args, name) != value and not (may_change and name == "rope_scaling"):
            raise contradiction(args, name, source, value)
    positions = config.max_position_embeddings
    if "max_position_embeddings" in args.explicit and args.max_position_embeddings > positions:
        if not may_change:
            asked = f"--max-position-embeddings {args.max_position_embeddings}"
            problem = f"{asked} is more than the {positions} of {source.location}"
            raise MastercopyError(f"{problem}. Only a model given to --load-pretrained can grow.")
        positions = args.max_position_embeddings
    return family.with_positions(config, positions, args)


def check_same_tuning(args: Settings, config: ModelConfig, continued: Source) -> None:
    """Refuse flags that change the adapters or the prompt of the `continued` checkpoint."""
    model = RunRecord.of(continued).model or {}
    recorded = _tuning_flags(replace(config, lora=LoraConfig.recorded(model), prompt=PromptConfig.recorded(model)))
    for name, value in _tuning_flags(config).items():
        if name in args.explicit and value != recorded.get(name):
            raise contradiction(args, name, continued, recorded.get(name) or "none")


def _tuning_flags(config: ModelConfig) -> dict[str, Any]:
    values: dict[str, Any] = {"lora_rank": 0, "continuous_prompt": config.prompt is not None}
    if lora := config.lora:
        values |= {"lora_rank": lora.rank, "lora_alpha": lora.alpha, "lora_modules": list(lora.layers)}
    if prompt := config.prompt:
        values |= {"prefix_prompt": prompt.prefix, "num_prompt_tokens": prompt.in_slots, "prompt_func": prompt.encoder}
    return values


def _check(args: Settings, config: ModelConfig) -> None:
    size = config.hidden_size
    heads = config.num_attention_heads
    if size % heads and not config.family_config.states_head_size:
        nearest = min((n for n in range(1, size + 1) if size % n == 0), key=lambda n: abs(n - heads))
        problem = f"--hidden-size {size} does not divide over --num-attention-heads {heads}"
        raise MastercopyError(f"{problem}. Try {nearest} heads.")
    if heads % args.model_parallel_size:
        layout = f"--model-parallel-size {args.model_parallel_size}"
        raise MastercopyError(f"{heads} attention heads do not divide over {layout}. Choose a divisor.")
    family = family_of(config)
    family.check_settings(args, config)
    report_lack(args, Fact.FAMILY_READS_IT, family.name, but_for=family.own_flags)
    if (args.tune_prefix_layers or 0) > config.num_layers:
        raise MastercopyError(f"--tune-prefix-layers is more than the model's {config.num_layers} layers.")
    # Only the default --seq-length is lowered to fit a short position table.
    if args.program and "seq_length" in args.explicit and args.seq_length > config.max_position_embeddings:
        problem = f"--seq-length {args.seq_length} is more than the model's {config.max_position_embeddings} positions"
        raise MastercopyError(f"{problem}. {family.remedy_for_length(config)}")

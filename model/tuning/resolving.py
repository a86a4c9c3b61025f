"""Choosing a run's LoRA and P-tuning settings from its flags and its checkpoint."""

from collections.abc import Sequence

from arguments import GENERATE, RUNS_TASK, Settings
from mastercopy.errors import MastercopyError, did_you_mean
from model.backbone import LoraConfig, PromptConfig
from model.family import Family

_EVERY_LAYER = ("all", "all-linear")


def resolve_lora(args: Settings, family: Family, recorded: LoraConfig | None) -> LoraConfig | None:
    """Return the run's LoRA config, or None. Flags override the checkpoint's settings."""
    rank = recorded.rank if recorded and "lora_rank" not in args.explicit else args.lora_rank
    if not rank:
        return None
    if args.freeze_transformer and args.tune_prefix_layers:
        raise MastercopyError("--tune-prefix-layers trains weights that LoRA freezes. Drop it, or give --lora-rank 0.")
    alpha = args.lora_alpha or (recorded.alpha if recorded and recorded.rank == rank else 2.0 * rank)
    if recorded and "lora_modules" not in args.explicit:
        return LoraConfig(rank, alpha, recorded.layers)
    return LoraConfig(rank, alpha, _named_layers(args.lora_modules, family))


def _named_layers(given: Sequence[str], family: Family) -> tuple[str, ...]:
    """Return the layers whose own or Transformers name ends in a `given` word. An empty `given` selects all."""
    words = " ".join(given).replace(",", " ").lower().split() or _EVERY_LAYER
    chosen = set()
    for word in words:
        names = family.lora_layers.items()
        found = {ours for ours, theirs in names if any(f".{each}".endswith(f".{word}") for each in (ours, theirs))}
        if not found and word not in _EVERY_LAYER:
            hint = did_you_mean(word, [name.rpartition(".")[2] for name in family.lora_layers])
            known = ", ".join(family.lora_layers)
            raise MastercopyError(f"--lora-modules {word} is not a layer that a {family.name} adapts: {known}.{hint}")
        chosen |= found or set(family.lora_layers)
    return tuple(name for name in family.lora_layers if name in chosen)


def resolve_prompt(args: Settings, recorded: PromptConfig | None, is_continued: bool) -> PromptConfig | None:
    """Return the run's P-tuning config, or None. Flags override the checkpoint's, but only for cloze tasks."""
    if args.program not in RUNS_TASK or not args.cloze_eval:
        return recorded if is_continued and args.program != GENERATE else None
    if not args.continuous_prompt:
        return recorded
    prompt = PromptConfig(
        recorded.prefix if recorded and "prefix_prompt" not in args.explicit else args.prefix_prompt,
        recorded.in_slots if recorded and "num_prompt_tokens" not in args.explicit else args.num_prompt_tokens,
        recorded.encoder if recorded and "prompt_func" not in args.explicit else args.prompt_func,
    )
    if not (prompt.length or recorded or is_continued):
        raise MastercopyError("--continuous-prompt has no vectors. Add --num-prompt-tokens N or --prefix-prompt N.")
    return prompt if prompt.length else None

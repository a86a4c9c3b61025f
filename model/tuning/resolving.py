"""Choosing a run's LoRA and P-tuning settings from its flags and its checkpoint."""

from collections.abc import Mapping, Sequence

from arguments import GENERATE, RUNS_TASK, Settings
from mastercopy.errors import MastercopyError, did_you_mean
from model.backbone import LoraConfig, ModelConfig, PromptConfig
from model.family import Family

_EVERY_LAYER = ("all", "all-linear")


def resolve_lora(args: Settings, family: Family, config: ModelConfig) -> LoraConfig | None:
    """Return the run's LoRA config, or None. Flags override the checkpoint's settings."""
    recorded = config.lora
    rank = recorded.rank if recorded and "lora_rank" not in args.explicit else args.lora_rank
    if not rank:
        return None
    if args.freeze_transformer and args.tune_prefix_layers:
        raise MastercopyError("--tune-prefix-layers trains weights that LoRA freezes. Drop it, or give --lora-rank 0.")
    alpha = args.lora_alpha or (recorded.alpha if recorded and recorded.rank == rank else 2.0 * rank)
    if recorded and "lora_modules" not in args.explicit:
        layers = recorded.layers
    else:
        layers = _named_layers(args.lora_modules, family.lora_layers(config), family.name)
    transposed = tuple(layer for layer in layers if layer in family.transposed_layers(config))
    return LoraConfig(rank, alpha, layers, transposed, recorded.tokens if recorded else ())


def _named_layers(given: Sequence[str], layers: Mapping[str, str], family: str) -> tuple[str, ...]:
    """Return the layers whose own or Transformers name ends in a `given` word. An empty `given` selects all."""
    words = " ".join(given).replace(",", " ").lower().split() or _EVERY_LAYER
    chosen = set()
    for word in words:
        found = {
            ours for ours in layers if any(f".{each}".lower().endswith(f".{word}") for each in (ours, layers[ours]))
        }
        if not found and word not in _EVERY_LAYER:
            hint = did_you_mean(word, [name.rpartition(".")[2] for name in layers])
            known = ", ".join(layers)
            raise MastercopyError(f"--lora-modules {word} is not a layer that a {family} adapts: {known}.{hint}")
        chosen |= found or set(layers)
    if not chosen:
        raise MastercopyError(f"this {family} has no linear layer that LoRA can adapt. Drop --lora-rank.")
    return tuple(name for name in layers if name in chosen)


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

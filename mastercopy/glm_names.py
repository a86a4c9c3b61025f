"""Rules that depend on the names of a GPT-2's or GLM's parameters."""

HEAD_PREFIXES = ("pool_layer.", "multichoice_head.")
PROMPT_PREFIX = "prompt_spell."


def is_decayed(name: str) -> bool:
    """Return whether weight decay applies to the parameter: to all but biases and layer norms."""
    return not name.endswith(".bias") and "layernorm" not in name.lower()


def optimizer_groups(names: list[str]) -> list[list[str]]:
    """Split names into two groups: those with weight decay, then the others.

    A 2021 checkpoint stores its unnamed optimizer tensors in the same order.
    """
    return [[name for name in names if is_decayed(name) == decayed] for decayed in (True, False)]

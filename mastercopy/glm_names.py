"""What follows from the name of a GPT-2's or GLM's parameter."""

HEAD_PREFIXES = ("pool_layer.", "multichoice_head.")


def is_decayed(name: str) -> bool:
    return not name.endswith(".bias") and "layernorm" not in name.lower()


def optimizer_groups(names: list[str]) -> list[list[str]]:
    """Decayed parameters, then the others. It is also the order of the unnamed tensors in a 2021 checkpoint."""
    return [[name for name in names if is_decayed(name) == decayed] for decayed in (True, False)]

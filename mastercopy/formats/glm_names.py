"""Rules that depend on the names of a GPT-2's or GLM's parameters."""

HEAD_OUTPUTS = "multichoice_head."  # a head's last layer
HEAD_PREFIXES = ("pool_layer.", HEAD_OUTPUTS)
MASKED_HEAD_PREFIX = "masked_head."  # an encoder's layers that predict masked tokens
PROMPT_PREFIX = "prompt_spell."


def optimizer_groups(names: list[str]) -> list[list[str]]:
    """Split parameter names into the two optimizer groups of a 2021 GLM checkpoint, which stores no names.

    The first group holds the weight matrices. The second holds the biases and layer norms.
    """
    second = [name for name in names if name.endswith(".bias") or "layernorm" in name.lower()]
    return [[name for name in names if name not in second], second]

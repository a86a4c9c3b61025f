"""Setting a built model's weights from a source that it does not continue."""

from arguments import FINETUNE, GENERATE, Settings
from mastercopy import ranks
from mastercopy.errors import CheckpointError, some_of
from mastercopy.live.state import LiveState
from mastercopy.loading import load_weights
from mastercopy.sources.base import Source
from model.initial import Fitted, fresh_value


def draw_weights(state: LiveState, seed: int) -> None:
    config = state.module.config
    with state.writing():
        for name, info in state.tensors.items():
            state.write(name, fresh_value(name, info.shape, config, seed))


def check_heads(state: LiveState, source: Source) -> None:
    """The one part of the shape that no tensor shows."""
    recorded = source.record.get("model", {}).get("num_attention_heads")
    built = getattr(getattr(state.module, "config", None), "num_attention_heads", recorded)
    if recorded not in (None, built):
        raise CheckpointError(f"{source.location} has {recorded} attention heads, and the model has {built}.")


def take_weights(state: LiveState, source: Source, args: Settings) -> None:
    """Load a source that may have fewer positions, fewer special tokens or another head."""
    check_heads(state, source)
    module = state.module
    if not hasattr(module, "pretrained_names"):  # a script's own kind of model
        load_weights(state, source)
        return
    fitted = Fitted(
        source, state.tensors, module.config, args.seed, args.position_init == "copy", module.tokenizer is not None
    )
    load_weights(state, fitted, may_lack=module.pretrained_names)
    module.pretrained_names = set(state.tensors)
    ranks.log(
        f"Loaded the weights of {source.location} ({source.kind})" + "".join(f"; {c}" for c in fitted.changes) + "."
    )
    if fitted.adds_values and (args.program == GENERATE or (args.program == FINETUNE and not args.epochs)):
        ranks.warn(
            "what was added to the model is untrained, and nothing trains it here: results that use it mean little."
        )
    if fitted.widened:
        ranks.log(f"Notice: it holds only half precision for {some_of(sorted(fitted.widened), 2)}.")

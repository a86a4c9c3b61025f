"""Loading a run's initial weights, and logging how they were adapted to the model."""

from collections.abc import Sequence
from pathlib import Path

import torch

from arguments import GENERATE, PREDICT, Fact, Settings, report_lack
from mastercopy.checkpoint.source import Source
from mastercopy.errors import CheckpointError, some_of
from mastercopy.live.loading import load_weights
from mastercopy.live.state import LiveState
from mastercopy.runs.record import RunRecord
from mastercopy.runtime import ranks
from mastercopy.storage.bucket import staging
from model.adapting import AdaptedSource
from model.backbone import ModelConfig, origin_of
from model.reader import HuggingFaceModel
from model.registry import family_of
from model.tuning import prompt
from mpu.random import derive_seed


class RandomWeights(Source):
    """A new model's weights. Each depends only on the seed and its name, so any one rank can draw it."""

    def __init__(self, live: LiveState, seed: int) -> None:
        super().__init__("the random weights")
        self.tensors = live.tensors
        self._module = live.module
        self._seed = seed

    def read(self, name: str) -> torch.Tensor:
        return family_of(self._module.config).initial_value(self._module, name, self.tensors[name].shape, self._seed)


def load_initial_weights(live: LiveState, source: Source, args: Settings, keeps_head: bool = True) -> None:
    """Load weights but no training state. The source may have a smaller embedding, or another head or adapter."""
    check_heads(live, source)
    module = live.module
    origin = origin_of(module)
    if origin is None:
        load_weights(live, source)
        return
    adapted = AdaptedSource(source, live, args.seed, args.position_init == "copy", keeps_head)
    load_weights(live, adapted, may_lack=origin.loaded)
    origin.loaded = set(live.tensors)
    origin.drawn = adapted.drawn
    origin.base_model = _base_model(source, adapted, module.config)
    origin.revision = RunRecord.of(source).revision
    ranks.log("; ".join([f"Loaded the weights of {source.location} ({source.kind})", *adapted.changes]) + ".")
    trains_nothing = args.program in (GENERATE, PREDICT) or args.only_scores
    if adapted.adds_untrained_values and trains_nothing:
        ranks.warn("what was added to the model is untrained, and nothing trains it: results that use it mean little.")
    elif frozen := _untrained(adapted, live):
        ranks.warn(f"what was added to {some_of(frozen)} is frozen, and stays untrained. Train it in full first.")
    if adapted.widened:
        ranks.log(f"Notice: it holds only half precision for {some_of(sorted(adapted.widened), 2)}.")


def _untrained(adapted: AdaptedSource, live: LiveState) -> list[str]:
    """Name the tensors that have grown and are frozen. LoRA trains the rows of --add-tokens itself."""
    lora = live.module.config.lora
    trained = adapted.word_tables if lora and lora.tokens else ()
    return [name for name in adapted.grown if name in live.frozen and name not in trained]


def _base_model(source: Source, adapted: AdaptedSource, config: ModelConfig) -> str | None:
    """Return the name of the Hugging Face model that a LoRA run adapts, or None if the run has altered it."""
    record = RunRecord.of(source)
    has_same_config = ((record.model or {}).get("encoder") or {}) == config.family_config.json
    if not (config.lora and has_same_config) or adapted.grown or adapted.merges_adapter:
        return None
    # A model fetched from a URL is deleted when the run ends, so its local path cannot name the base.
    if isinstance(source, HuggingFaceModel) and not Path(source.location).is_relative_to(staging.root()):
        return source.name
    return record.base_model


def check_heads(live: LiveState, source: Source) -> None:
    """Raise if the source has another number of attention heads, which tensor shapes alone cannot reveal."""
    recorded = (RunRecord.of(source).model or {}).get("num_attention_heads")
    built = getattr(getattr(live.module, "config", None), "num_attention_heads", recorded)
    if recorded not in (None, built):
        raise CheckpointError(f"{source.location} has {recorded} attention heads, and the model has {built}.")


def start_prompt_from_words(live: LiveState, label_tokens: Sequence[int], args: Settings) -> None:
    """Initialise the P-tuning prompt from word embeddings, unless one was loaded. Every rank must call this."""
    module = live.module
    if module.origin.loaded and prompt.TABLE not in module.origin.drawn:
        report_lack(args, Fact.NEW_PROMPT)
        return
    name = next(name for name in live.tensors if live.owner(name) is module.input_table())
    rng = torch.Generator().manual_seed(derive_seed(args.seed, "--prompt-init"))
    table = prompt.table_from_words(live.read(name).cpu(), module.config.prompt.length, sorted(set(label_tokens)), rng)
    with live.writing():
        live.write(prompt.TABLE, table)

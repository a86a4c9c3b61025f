"""Our names for the tensors of Transformers' models.

A causal model keeps its names. An encoder's heads get fixed prefixes, so that one can be swapped for another.
"""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from torch import nn

from mastercopy.formats.glm_names import MASKED_HEAD_PREFIX
from model.huggingface.config import CAUSAL, CLASSIFIER, MASKED, class_for, config_object, meta_network, plain_json

_ODD_SIZE, _ODD_ROWS = 7919, 1_000_003  # numbers of classes and of tokens that no other layer has by chance
# Format 1 fixed these names: the layer before BERT's and RoBERTa's last, and the prefix of RoBERTa's body.
_POOL_LAYERS = {"bert": "bert.pooler.dense", "roberta": "classifier.dense"}
_BODIES = {"roberta": ("roberta.", "bert.")}


class Names:
    """Translates the names of one model's tensors, under any of its heads."""

    def __init__(self, config: Mapping[str, Any], is_encoder: bool) -> None:
        networks = {}
        for auto_class in (MASKED, CLASSIFIER) if is_encoder else (CAUSAL,):
            settings = config_object(config, vocab_size=_ODD_ROWS)
            settings.num_labels = _ODD_SIZE
            if class_for(auto_class, settings):
                networks[auto_class] = meta_network(auto_class, settings)
        self.auto_classes = tuple(networks)
        self._ours: dict[str, str] = {}  # by the paths of layers
        self._body = _BODIES.get(config["model_type"], ("", "")) if is_encoder else ("", "")
        if is_encoder:
            self._name_heads(networks, _POOL_LAYERS.get(config["model_type"]))
        self._theirs = {ours: theirs for theirs, ours in self._ours.items()}
        entries = {name: each for network in networks.values() for name, each in network.state_dict().items()}
        first = next(iter(networks.values()))
        self.base_prefix = next(path for path, each in first.named_modules() if each is first.base_model)
        self.has_usual_prefix = any(name.startswith("model.") for name in entries)
        self.word_tables = [
            self.ours(name) for name in self.in_order(entries) if entries[name].shape[:1] == (_ODD_ROWS,)
        ]

    def _name_heads(self, networks: Mapping[str, Any], pool_layer: str | None) -> None:
        layers = {kind: {name.rpartition(".")[0] for name in each.state_dict()} for kind, each in networks.items()}
        masked, classifier = layers.get(MASKED), layers.get(CLASSIFIER)
        for kind, own, other in ((MASKED, masked, classifier), (CLASSIFIER, classifier, masked)):
            for path in own or ():
                is_in_body = path.startswith(f"{networks[kind].base_model_prefix}.") if other is None else path in other
                if not is_in_body:
                    self._ours[path] = (MASKED_HEAD_PREFIX if kind == MASKED else "pool_layer.") + path
        if CLASSIFIER in networks:
            linears = (
                (path, each) for path, each in networks[CLASSIFIER].named_modules() if isinstance(each, nn.Linear)
            )
            self._ours |= {path: "multichoice_head" for path, each in linears if each.out_features == _ODD_SIZE}
        if pool_layer:
            self._ours[pool_layer] = "pool_layer"

    def in_order(self, theirs: Iterable[str]) -> list[str]:
        """Put the body's tensors first, so that a tied tensor goes by its name there under every head."""
        return sorted(theirs, key=lambda name: not name.startswith(f"{self.base_prefix}."))

    def ours(self, theirs: str) -> str:
        return _renamed(theirs, self._ours, *self._body)

    def theirs(self, ours: str) -> str:
        return _renamed(ours, self._theirs, *reversed(self._body))


def _renamed(name: str, layers: Mapping[str, str], old_prefix: str, new_prefix: str) -> str:
    layer, _, attribute = name.rpartition(".")
    if layer in layers:
        return f"{layers[layer]}.{attribute}"
    return new_prefix + name.removeprefix(old_prefix) if name.startswith(old_prefix) else name


def names_of(config: Mapping[str, Any], is_encoder: bool) -> Names:
    """Return a model's `Names`. The first call builds models, and so must not come while an engine is building one."""
    return _cached(json.dumps(plain_json(config), sort_keys=True), is_encoder)


@lru_cache(maxsize=16)
def _cached(config: str, is_encoder: bool) -> Names:
    return Names(json.loads(config), is_encoder)

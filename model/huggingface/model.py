"""One of Transformers' models as a `Backbone`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import mpu
from data_utils.batching import PackedBatch
from mastercopy import MastercopyError
from mastercopy.live.masters import set_master
from mastercopy.runtime.pretrained import quiet_transformers
from model.backbone import Backbone, Cache, ModelConfig, ModelOutput, RunOptions, model_type_of
from model.huggingface import calling
from model.huggingface.config import (
    CAUSAL,
    CLASSIFIER,
    MASKED,
    build_network,
    config_object,
    meta_network,
    stock_config,
)
from model.huggingface.names import Names, names_of
from model.huggingface.scored_rows import ScoredRowsOnly
from ops.dispatch import uses_onednn
from ops.override import KernelOverride, current_override
from ops.packed_attention import SequenceInfo

# What the dropout flags set, under the names of different models.
DROPOUTS = {
    "hidden_dropout": ("hidden_dropout_prob", "hidden_dropout", "dropout", "resid_pdrop", "embd_pdrop", "mlp_dropout"),
    "attention_dropout": ("attention_probs_dropout_prob", "attention_dropout", "attn_pdrop"),
    "output_dropout": ("classifier_dropout", "seq_classif_dropout", "classifier_dropout_prob", "cls_dropout"),
}
_AUXILIARY_LOSSES = ("output_router_logits", "z_loss_coefficient")


def own_dropouts(config: ModelConfig) -> dict[str, float]:
    """Return the model's own value for each dropout flag that it has a setting for."""
    text = stock_config(config).text
    found = {flag: [text[key] for key in keys if key in text] for flag, keys in DROPOUTS.items()}
    own = {flag: values[0] for flag, values in found.items() if values}
    return {flag: own.get("hidden_dropout") or 0.0 if value is None else value for flag, value in own.items()}


def network_config(config: ModelConfig, options: RunOptions | None = None) -> Any:
    """Return Transformers' config, with the run's vocabulary and head, and any dropouts that `options` changes."""
    stock = stock_config(config)
    changes: dict[str, Any] = {"vocab_size": config.vocab_size}
    for flag, value in own_dropouts(config).items() if options else ():
        follows_another = any(stock.text.get(key, 0) is None for key in DROPOUTS[flag])
        if getattr(options, flag) != value or follows_another:
            changes |= {key: getattr(options, flag) for key in DROPOUTS[flag] if key in stock.text}
    result = config_object(stock.json, **changes)
    if stock.traits.is_encoder and config.num_classes:
        result.num_labels = config.num_classes
    return result


def auto_class_of(config: ModelConfig) -> str:
    if not stock_config(config).traits.is_encoder:
        return CAUSAL
    return CLASSIFIER if config.num_classes else MASKED


class TransformersModel(Backbone):
    """The base of both kinds. `state_dict` gives the tensors the names that `Names` has for them."""

    def __init__(self, config: ModelConfig, options: RunOptions, recompute: Callable[..., Any]) -> None:
        super().__init__(config, options)
        stock = stock_config(config)
        self.traits = stock.traits
        self.runs_hooks_of_blocks = model_type_of(config) != "squeezebert"
        self.skips_blocks = stock.layer_drop_key is not None
        names = names_of(stock.json, self.traits.is_encoder)
        if auto_class_of(config) not in names.auto_classes:
            purpose = "classifier head" if config.num_classes else "head for masked tokens, which pretraining needs"
            raise MastercopyError(f"Transformers' {stock.json['model_type']} has no {purpose}. Use another model.")
        calling.register_packed_attention()
        attention = {"attn_implementation": calling.PACKED} if self.traits.packs else {}
        self.network: Any = build_network(auto_class_of(config), network_config(config, options), **attention)
        for name, parameter in self.network.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and names.ours(name) not in self.traits.unused)
        for layer in self.network.modules():
            layer._load_state_dict_pre_hooks.clear()  # they rename the tensors of old files, which is already done
        if options.layers_per_checkpoint:
            if not self.network.supports_gradient_checkpointing:
                raise MastercopyError(f"Transformers' {stock.json['model_type']} has no --checkpoint-activations.")
            self.network._set_gradient_checkpointing(True, recompute)
        self._register_state_dict_hook(partial(_rename, names))

    def blocks(self) -> list[nn.Module]:
        return list(self.network.base_model.get_submodule(self.traits.blocks))

    def word_tables(self) -> list[nn.Module]:
        has_output = self.config.num_classes is None and self.network.get_output_embeddings() is not None
        return [self.network.get_input_embeddings(), *([self.network.get_output_embeddings()] if has_output else [])]

    def own_norms(self) -> tuple[type[nn.Module], ...]:
        return tuple({type(layer) for layer in self.network.modules() if "Norm" in type(layer).__name__})

    def restore_buffers(self, dtype: torch.dtype | None = None) -> None:
        """Give each buffer the dtype and values that `from_pretrained` would, for weights of this precision."""
        if not list(self.network.buffers()):
            return
        dtype = dtype or self.network.get_input_embeddings()._parameters["weight"].dtype
        fresh = meta_network(auto_class_of(self.config), network_config(self.config), dtype)
        for layer in fresh.modules():
            layer._buffers |= {k: torch.zeros_like(v, device="cpu") for k, v in layer._buffers.items() if v is not None}
        with quiet_transformers():
            fresh.initialize_weights()
        for name, value in fresh.named_buffers():
            buffer = self.network.get_buffer(name)
            buffer.data = value.to(buffer.device)
            set_master(buffer, None)

    def _scored(self, logits: Tensor, batch: PackedBatch, auxiliary_loss: Tensor | None = None) -> ModelOutput:
        if batch.targets is None:
            return ModelOutput(logits=logits, auxiliary_loss=auxiliary_loss)
        settings = {"reduction": "sum" if batch.sums_losses else "none", "label_smoothing": batch.label_smoothing}
        loss = F.cross_entropy(logits.float(), batch.targets, **settings)  # type: ignore[arg-type]
        output = ModelOutput(loss=loss) if batch.sums_losses else ModelOutput(log_probs=-loss)
        return output._replace(auxiliary_loss=auxiliary_loss)


def _rename(names: Names, module: nn.Module, entries: dict[str, Tensor], prefix: str, _: Any) -> None:
    child = f"{prefix}network."
    theirs = {key.removeprefix(child): entries.pop(key) for key in list(entries) if key.startswith(child)}
    entries.update({prefix + names.ours(name): theirs[name] for name in names.in_order(theirs)})


class Encoder(TransformersModel):
    """An encoder under Transformers' own head: for classes, or else for masked tokens."""

    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__(config, options, mpu.checkpoint)

    def forward(self, batch: PackedBatch) -> ModelOutput:
        if not self.traits.pads:
            return self._each_alone(batch)
        if self.traits.packs:
            inputs, scored = calling.packed_inputs(self.network, batch, self.traits.first_position), batch.scored
        else:
            inputs, places = calling.padded_inputs(self.network, batch)
            scored = places[batch.scored]
        kernels = KernelOverride(draws_masks=True)
        if self.config.num_classes and self.traits.packs:
            kernels = inputs["backend"] = ScoredRowsOnly(batch, self.traits.attention_calls)
        with kernels:
            if self.config.num_classes is None:
                return self._scored(calling.token_logits(self.network, inputs, scored)[0], batch)
            logits = self.network(**inputs, return_dict=True).logits
        return ModelOutput(logits=logits.index_select(0, scored) if self.traits.packs else logits)

    def _each_alone(self, batch: PackedBatch) -> ModelOutput:
        rows = [
            self.network(**inputs, return_dict=True).logits for inputs in calling.inputs_of_each(self.network, batch)
        ]
        if self.config.num_classes is None:
            return self._scored(torch.cat(rows, 1)[0].index_select(0, batch.scored), batch)
        return ModelOutput(logits=torch.cat(rows))


def _recompute_causal(block: Callable[..., Any], *inputs: Any, **keywords: Any) -> Any:
    """Run a block under an activation checkpoint, both times with the kernels of its caller.

    A re-entrant checkpoint would cut off what a block hands on beside its result, such as a router's logits.
    """
    override = current_override()

    def run(*inputs: Any) -> Any:
        with override():
            return block(*inputs, **keywords)

    return checkpoint(run, *inputs, use_reentrant=False, determinism_check="none")


class CausalModel(TransformersModel):
    """A causal language model, on padded batches. As a classifier it gets our own head.

    It is never packed: some settings act only after thousands of tokens, where no short probe would see them.
    """

    def __init__(self, config: ModelConfig, options: RunOptions) -> None:
        super().__init__(config, options, _recompute_causal)
        text = stock_config(config).text
        self._has_auxiliary_loss = any(text.get(key) for key in _AUXILIARY_LOSSES)
        if self._has_auxiliary_loss:  # the model's `loss` is then only what it adds to the cross-entropy
            self.network.loss_function = lambda logits, *_, **__: logits.new_zeros((), dtype=torch.float32)
        if config.num_classes is not None:  # a classifier stores the output layer, but never uses it
            is_narrowed = self.network.get_input_embeddings().embedding_dim != config.hidden_size
            if is_narrowed or self.network.base_model is self.network:
                problem = f"this {model_type_of(config)} does not hand out its last hidden states, and so takes no head"
                raise MastercopyError(f"{problem}. Add --cloze-eval.")
            used = set(self.network.base_model.parameters())
            for parameter in self.network.parameters():
                parameter.requires_grad_(parameter.requires_grad and parameter in used)
        self.add_head()

    def new_cache(self, prompts: Sequence[SequenceInfo], beams: int, max_new_tokens: int) -> Cache:
        if self.traits.caches:
            return calling.CachedDecoding(beams)
        return calling.RepeatedDecoding(beams, self.config.max_position_embeddings)

    def forward(self, batch: PackedBatch, cache: Any = None) -> ModelOutput:
        # In half precision, `FP16_Module` has already sent the layers to our kernels.
        needs_override = uses_onednn() and current_override() is nullcontext
        with KernelOverride(only_linear=True) if needs_override else nullcontext():
            return self._forward(batch, cache)

    def _forward(self, batch: PackedBatch, cache: Any) -> ModelOutput:
        if cache:
            return ModelOutput(logits=cache.logits(self.network, batch))
        inputs, places = calling.padded_inputs(self.network, batch)
        inputs["use_cache"] = False
        scored = places[batch.scored]
        if self.config.num_classes is not None:
            hidden = self.network.base_model(**inputs, return_dict=True).last_hidden_state
            return ModelOutput(logits=self.classify(hidden.flatten(0, 1).index_select(0, scored)))
        if self._has_auxiliary_loss and self.training:
            logits, output = calling.token_logits(self.network, inputs | {"labels": inputs["input_ids"]}, scored)
            return self._scored(logits, batch, output.loss)
        return self._scored(calling.token_logits(self.network, inputs, scored)[0], batch)

"""Restoring a model's fp32 values after an engine, or `from_pretrained` under ZeRO-3, rounded them."""

from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from mastercopy.checkpoint.precision import HALF_DTYPES, fits_in, rounds_to
from mastercopy.checkpoint.source import Source, View
from mastercopy.errors import CheckpointError, MastercopyError, some_of
from mastercopy.formats.imports.huggingface import HuggingFaceFiles, weight_files
from mastercopy.formats.imports.originals import Originals, plain_name
from mastercopy.live.masters import master_of, set_master
from mastercopy.live.notes import note, notes
from mastercopy.live.state import LiveState
from mastercopy.live.wrappers import is_a
from mastercopy.live.zero import is_partitioned
from mastercopy.runtime import ranks


class AsLoaded(View):
    """A view of weight files that renames, joins and splits tensors as `from_pretrained` does.

    Only the latest conversion is cached. `tensors` lists a converted tensor with the shape of its first input.
    """

    def __init__(self, files: Source, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        super().__init__(files)
        self._model = model
        rules = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._inputs: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self._first_output: dict[str, str] = {}
        own_names = {plain_name(name): True for name, _ in (*model.named_parameters(), *model.named_buffers())}
        for stored in sorted(files.tensors, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, own_names)
            if name not in own_names and stored in own_names:  # a rule matched by mistake; Transformers ignores it too
                name, pattern = stored, None
            self._inputs[name].append((stored, pattern))
            targets = self._converters[pattern].target_patterns if pattern else [name]
            self._first_output |= {name.replace(targets[0], target): name for target in targets}
        origin = {name: self._inputs[first][0][0] for name, first in self._first_output.items()}
        self.tensors = {name: files.tensors[stored] for name, stored in origin.items()}
        self.stored_as = {name: files.stored_as[stored] for name, stored in origin.items()}
        self.widened = {name for name, stored in origin.items() if stored in files.widened}
        self._convert = lru_cache(1)(self._convert)  # type: ignore[method-assign]

    def read(self, name: str) -> Tensor:
        first = self._first_output[name]
        stored, pattern = self._inputs[first][0]
        if pattern is None:
            return self.inner.read(stored)
        try:
            value = self._convert(first, pattern)[name]
        except Exception as error:  # a conversion runs model-specific code, which can raise anything
            raise CheckpointError(f"{name} cannot be made from the tensors of {self.location} ({error!r}).") from error
        return (value[0] if isinstance(value, list) else value).contiguous()

    @torch.no_grad()
    def _convert(self, name: str, pattern: str) -> dict[str, Any]:
        converter = deepcopy(self._converters[pattern])
        converter.collected_tensors.clear()
        for stored, its_pattern in self._inputs[name]:
            converter.add_tensor(name, stored, its_pattern, self.inner.read(stored))
        return converter.convert(name, model=self._model, config=self._model.config)


def _source_files(model: nn.Module) -> list[Source]:
    """Return the files that the Transformers models inside `model` were loaded from, if still on this machine."""
    outermost: dict[tuple[str, str | None], Any] = {}
    for module in model.modules():
        if is_a(module, "transformers", "PreTrainedModel") and module.name_or_path:
            outermost.setdefault((str(module.name_or_path), getattr(module.config, "_commit_hash", None)), module)
    sources: list[Source] = []
    for (name, revision), module in outermost.items():
        try:
            if paths := weight_files(name, download=False, revision=revision):
                files = HuggingFaceFiles(name, paths)
                sources += [AsLoaded(files, module), files]
        except MastercopyError as error:
            ranks.warn(f"the original fp32 weights cannot be read again: {error}")
    return sources


class _Search:
    """Looks for a tensor's original fp32 values on this rank, in its fp32 backup and in the model's files."""

    def __init__(self, state: LiveState) -> None:
        self._state = state
        sources = _source_files(state.module)
        self._files = Originals(sources)
        self.has_files = bool(sources)

    def backup(self, name: str) -> Tensor | None:
        """Return the tensor's fp32 backup, if it has one that covers the whole tensor."""
        backup = master_of(self._state.tensor(name))
        is_whole = backup is not None and not backup.requires_grad and backup.shape == self._state.tensors[name].shape
        return backup if is_whole else None

    def _stored(self, name: str) -> list[tuple[Source, str]]:
        """Return the tensors in the model's files that match `name` or a name tied to it."""
        aliases = [alias for alias, target in self._state.ties.items() if target == name]
        return [found for each in (name, *aliases) for found in self._files.candidates(each)]

    def is_stored_as_half(self, name: str) -> bool:
        """Return whether the model's files hold the tensor only in the half-precision dtype that the model uses."""
        dtypes = {source.stored_as[stored] for source, stored in self._stored(name)}
        return dtypes <= set(HALF_DTYPES) and dtypes == {self._state.store.dtype(self._state.tensor(name))}

    def may_be_recoverable(self, name: str) -> bool:
        if not self._state.tensors[name].dtype.is_floating_point:
            return False
        return self.backup(name) is not None or (bool(self._stored(name)) and not self.is_stored_as_half(name))

    def original(self, name: str, weight: Tensor) -> Tensor | None:
        """Return the original fp32 values of `weight` from its backup or the model's files, or None if none match.

        Rows that were added after loading are taken from `weight`.
        """
        backup = self.backup(name)
        if backup is not None and (torch.equal(backup, weight) or rounds_to(backup, weight)):
            return backup
        for source, stored in self._stored(name):
            try:
                value = source.read(stored).to(weight.dtype)
            except CheckpointError:  # skip an unreadable tensor, as if the files lacked it
                continue
            if value.dim() and weight.dim() and value.shape[1:] == weight.shape[1:] and len(value) != len(weight):
                value = torch.cat([value[: len(weight)], weight[len(value) :]])
            if torch.equal(value, weight) or rounds_to(value, weight):
                return value
        return None


def recover(state: LiveState, names: Iterable[str]) -> None:
    """Restore the fp32 values of the rounded tensors `names`, from their backups or else from the model's files."""
    names = list(names)
    search = _Search(state)
    # Reading a weight is a collective, so all ranks must use the same list, even ranks that cannot see the files.
    recoverable = ranks.union(name for name in names if search.may_be_recoverable(name))
    accounted_for = set(ranks.union(name for name in names if search.is_stored_as_half(name)))
    if recoverable:
        with state.writing():
            accounted_for.update(name for name in recoverable if _recover_one(state, search, name))
    state.drop_unused_backups(names)
    _mark_lost(state, [name for name in names if name not in accounted_for], search.has_files)
    state.widened.clear()


def _recover_one(state: LiveState, search: _Search, name: str) -> bool:
    """Restore one tensor's fp32 values, and return whether any rank found them.

    If only some ranks find the values, the first of those ranks broadcasts them, so that replicas stay equal.
    """
    weight = state.read_weight(name).cpu()
    original = search.original(name, weight)
    if search.backup(name) is not None:
        set_master(state.tensor(name), None)
    found = ranks.gather(original is not None)
    if not any(found):
        return False
    if not all(found):
        original = ranks.broadcast(weight if original is None else original, found.index(True))
    assert original is not None
    state.write(name, original)
    return True


def _mark_lost(state: LiveState, names: list[str], has_files: bool) -> None:
    """Mark and warn of the tensors whose fp32 values were lost when `from_pretrained` loaded them under ZeRO-3."""

    def is_rounded(name: str) -> bool:
        values = state.store.weight_piece(state.tensor(name)).values
        return values.is_floating_point() and any(fits_in(values, half) for half in HALF_DTYPES)

    partitioned = [name for name in names if is_partitioned(state.tensor(name))]
    loaded = [name for name in partitioned if getattr(state.tensor(name), "_is_hf_initialized", False)]
    # A copied or resized tensor loses `_is_hf_initialized`. Without files to compare with, suspect every tensor.
    suspects = partitioned if loaded and not has_files else loaded
    everyone = ranks.distinct([name for name in suspects if is_rounded(name)])
    lost = set.intersection(*map(set, everyone))
    for name in lost:
        state.mark_rounded_at_start(name)
    if lost:
        ranks.warn(
            f"only half-precision values exist for {some_of(sorted(lost))}: ZeRO-3 rounded the weights as they were "
            "loaded, and their originals are not in the model's files. Checkpoints mark them as widened. "
            "Load the model from a folder that stays in place."
        )


def recover_frozen(state: LiveState, names: Iterable[str]) -> None:
    """Try to restore fp32 values for the tensors in `names` that have only half precision. Each is tried once."""
    only_half = filter(state.is_only_half, names)
    untried = ranks.union(name for name in only_half if not notes(state.tensor(name)).get("recovery_tried"))
    for name in untried:
        note(state.tensor(name), recovery_tried=True)
    if untried:
        recover(state, [name for name in untried if name not in state.rounded_at_start])


def warn_of_widened(state: LiveState) -> None:
    """Warn of tensors that exist only in half precision, except those already reported when ZeRO-3 loaded them."""
    if widened := ranks.union(sorted(state.widened - state.rounded_at_start)):
        remedy = "Call mastercopy.remember_fp32(model) before the model is rounded."
        if all(name in state.tensors and master_of(state.tensor(name)) is not None for name in widened):
            remedy = "They were changed in half precision, as by merging LoRA there. Do that in fp32."
        ranks.warn(f"only half-precision values exist for {some_of(widened)}. {remedy}")

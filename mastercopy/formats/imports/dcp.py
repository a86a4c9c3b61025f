"""The reader for the model and optimizer in a `torch.distributed.checkpoint` (DCP) folder, as FSDP jobs save it."""

import re
from collections import Counter
from itertools import takewhile
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor

from mastercopy.checkpoint import param_groups
from mastercopy.checkpoint.precision import stored_dtype
from mastercopy.checkpoint.source import Source, TensorInfo
from mastercopy.checkpoint.tensorfile import tensor_bytes
from mastercopy.errors import CheckpointError, Unsupported, some_of
from mastercopy.formats.imports.dcp_files import METADATA, DcpFiles
from mastercopy.formats.imports.huggingface import read_json, saved_file

# Transformers' Trainer saves the model and the optimizer as two DCP checkpoints, in these subfolders.
TRAINER_MODEL, _TRAINER_OPTIMIZER = "pytorch_model_fsdp_0", "optimizer_0"
_MODEL_KEYS = ("model", "module", "state_dict", "model_state", "model_state_dict")
_PROGRESS_KEYS = {"train_state", "dataloader", "lr_scheduler", "scheduler", "rng_state"}
_STEP_KEY = re.compile(r"([^.]+\.)?(step|global_step|iteration)")
_OPTIMIZER_KEY = re.compile(r"((?:.*?\.)??)(?:param_groups(?:\..+)?|state\..+\.exp_avg)")


def holds_dcp(folder: Path) -> bool:
    return (folder / METADATA).is_file() or any(folder.glob("*.distcp")) or (folder / TRAINER_MODEL).is_dir()


class DistributedCheckpoint(Source):
    """A DCP checkpoint. Programs nest their state differently, so the model and optimizer are found by key names.

    In the methods, `root` is the prefix of an optimizer's keys, such as "optimizer.".
    """

    kind = "PyTorch distributed checkpoint"

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self._folder = folder.parent if folder.name == TRAINER_MODEL else folder
        is_from_trainer = (self._folder / TRAINER_MODEL).is_dir()
        self._model = DcpFiles(self._folder / TRAINER_MODEL if is_from_trainer else folder)
        self._optimizer = self._model
        if is_from_trainer and (self._folder / _TRAINER_OPTIMIZER).is_dir():
            self._optimizer = DcpFiles(self._folder / _TRAINER_OPTIMIZER)
        self._moment_keys: dict[tuple[str, str], str] = {}
        try:
            self._open()
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            raise Unsupported(f"{folder} is not laid out as a model with its optimizer ({error!r}).") from error

    def _open(self) -> None:
        roots = sorted({found[1] for key in self._optimizer.paths if (found := _OPTIMIZER_KEY.fullmatch(key))})
        of_optimizers = tuple(root + part for root in roots for part in ("state.", "param_groups"))
        others = [key for key in self._model.tensors if not key.startswith(of_optimizers)]
        self._keys = _model_keys({key: self._model.paths[key] for key in others})
        if not self._keys:
            raise CheckpointError(f"{self.location} holds no model's tensors. Give the folder that has the model.")
        if flat := [name for name in self._keys if name.endswith("_flat_param")]:
            raise Unsupported(f"{self.location} is FSDP's LOCAL_STATE_DICT, which has no layout for {some_of(flat)}.")
        for name, key in self._keys.items():
            self.list_stored(name, *self._model.tensors[key])
        left_over = set(others) - set(self._keys.values())
        self._list_optimizers({root: self._read_groups(root) for root in roots}, left_over)
        self._find_ties()
        self.record = {"has_optimizer": bool(self.moments or self.optimizer.groups)}
        steps = [key for key in self._model.paths if _STEP_KEY.fullmatch(key) and key not in self._keys.values()]
        self.unread_other += sorted(left_over - set(steps))
        numbers = [_number(self._model, key) for key in steps]
        if (self._folder / "trainer_state.json").is_file():
            numbers = [read_json(self._folder / "trainer_state.json").get("global_step")]
        if len(numbers) == 1 and numbers[0] is not None:
            self.record["iteration"] = int(numbers[0])

    def _list_optimizers(self, groups_by_root: dict[str, list[dict[str, Any]]], left_over: set[str]) -> None:
        """Register each optimizer's state. If two optimizers name the same parameter, skip both and report them."""
        named = {root: self._named_by(root, groups) for root, groups in groups_by_root.items()}
        claims = {root: names & self.tensors.keys() for root, names in named.items()}
        claims |= {root: set() for root, names in claims.items() if self._trains_another_model(root, names, left_over)}
        claimants = Counter(name for names in claims.values() for name in names)
        for root, groups in groups_by_root.items():
            label = root.removesuffix(".")
            if any(claimants[name] > 1 for name in claims[root]):
                self.unread_state.append(f"{label} (another optimizer has parameters of the same names)")
            elif named[root] and not claims[root]:  # the optimizer trains another model, or uses other names
                (self.unread_other if claimants else self.unread_state).append(label)
            else:
                self._list_state(root, groups)
                self._list_groups(groups)

    def _trains_another_model(self, root: str, names: set[str], left_over: set[str]) -> bool:
        """Return whether the optimizer at `root` trains a second model, as `critic_optimizer` trains `critic`."""
        part = re.sub(r"[._]?opt\w*\.$", "", root) + "."
        if not names or any(key.startswith(part) for key in self._keys.values()):
            return False
        return any(key.startswith(part) and key.endswith(f".{min(names)}") for key in left_over)

    def _named_by(self, root: str, groups: list[dict[str, Any]]) -> set[str]:
        """Return the names of the parameters of the optimizer at `root`, skipping any saved only as an index."""
        listed = {str(name) for group in groups for name in _names_in(group)}
        with_state = {rest.rpartition(".")[0] for rest in self._entries_under(f"{root}state.")}
        return {name for name in listed | with_state if not name.isdecimal()}

    def _entries_under(self, prefix: str) -> dict[str, str]:
        return {key.removeprefix(prefix): key for key in self._optimizer.paths if key.startswith(prefix)}

    def _read_groups(self, root: str) -> list[dict[str, Any]]:
        """Return an optimizer's `param_groups`, whether saved as one entry, by group or by parameter."""
        if f"{root}param_groups" in self._optimizer.paths:  # before PyTorch 2.3 the list was one entry
            return list(self._optimizer.read(f"{root}param_groups"))
        groups: dict[str, dict[str, Any]] = {}
        for rest, key in self._entries_under(f"{root}param_groups.").items():
            owner, _, setting = rest.rpartition(".")
            groups.setdefault(owner, {})[setting] = self._optimizer.read(key)
        if all("params" in group for group in groups.values()):
            return [groups[number] for number in sorted(groups, key=int)]
        # `flatten_optimizer_state_dict`, which torchtitan uses, repeats a group's settings for each parameter.
        alike: dict[str, dict[str, Any]] = {}
        for name, group in groups.items():
            alike.setdefault(repr(sorted(group.items())), {**group, "params": []})["params"].append(name)
        return list(alike.values())

    def _list_state(self, root: str, groups: list[dict[str, Any]]) -> None:
        # A plain `optimizer.state_dict()` keys its state by index. It has names only if given `named_parameters()`.
        names: dict[str, str] = {}
        for group in groups:
            names.update(zip(map(str, group["params"]), group.get("param_names", ()), strict=False))
        for rest, key in self._entries_under(f"{root}state.").items():
            owner, _, part = rest.rpartition(".")
            if not self._list_entry(names.get(owner, owner), part, key):
                self.unread_state.append(key)

    def _list_entry(self, name: str, part: str, key: str) -> bool:
        """Register one entry of a parameter's optimizer state. Return False unless it is a new moment or scalar."""
        if name not in self.tensors or (name, part) in self._moment_keys or part in self.scalars.get(name, ()):
            return False
        info = self._optimizer.tensors.get(key)
        if info and info.shape == self.tensors[name].shape and part != "step":
            self.moments.setdefault(name, []).append(part)
            self._moment_keys[name, part] = key
            return True
        number = _number(self._optimizer, key)
        if number is not None:
            self.scalars.setdefault(name, {})[part] = number
        return number is not None

    def _list_groups(self, groups: list[dict[str, Any]]) -> None:
        self.unread_state += param_groups.unsavable_entries(groups)
        named = [param_groups.describe(group, _names_in(group)) for group in groups]
        if all(name in self.tensors for group in named for name in group["params"]):
            self.optimizer.groups += named

    def _find_ties(self) -> None:
        """Infer tied weights, which DCP does not record: tie a tensor without moments to an equal, trained tensor."""
        trained_infos = {self.tensors[name] for name in self.moments}
        stateless = [name for name, info in self.tensors.items() if name not in self.moments and info in trained_infos]
        infos = {self.tensors[name] for name in stateless}
        owners = {self._fingerprint(name): name for name in self.moments if self.tensors[name] in infos}
        for name in stateless:
            fingerprint = self._fingerprint(name)
            if fingerprint and fingerprint in owners:
                self.ties[name] = owners[fingerprint]
                del self.tensors[name]
                self.widened.discard(name)
        if trained := {name for group in self.optimizer.groups for name in group["params"]}:
            self.frozen = self.tensors.keys() - trained  # the files cannot tell buffers from frozen tensors

    def _fingerprint(self, name: str) -> tuple[TensorInfo, bytes] | None:
        """Hash a tensor. Return None for a constant tensor, which may equal another by chance."""
        value = self.read(name).flatten()
        if (value == value[:1]).all():
            return None
        return self.tensors[name], xxhash.xxh3_128_digest(tensor_bytes(value))

    def read(self, name: str) -> Tensor:
        return self._model.read(self._keys[name]).to(self.tensors[name].dtype)

    def moment_info(self, name: str, key: str) -> TensorInfo:
        shape, dtype = self._optimizer.tensors[self._moment_keys[name, key]]
        return TensorInfo(shape, stored_dtype(dtype))

    def read_moment(self, name: str, key: str) -> Tensor:
        return self._optimizer.read(self._moment_keys[name, key]).to(self.moment_info(name, key).dtype)

    def attachment(self, name: str) -> bytes | None:
        return saved_file(self._folder, name)


def _names_in(group: dict[str, Any]) -> list[Any]:
    return list(group.get("param_names", group["params"]))


def _number(files: DcpFiles, key: str) -> float | None:
    if key in files.tensors:
        return files.read(key).item() if files.tensors[key].shape == () else None
    value = files.read(key)
    return value if isinstance(value, int | float) else None


def _model_keys(paths: dict[str, tuple[str, ...]]) -> dict[str, str]:
    """Map the name of each of the model's tensors to its DCP key.

    Unless exactly one outermost key is named like "model", all tensors are taken to be the model's.
    """
    paths = {key: path for key, path in paths.items() if not _PROGRESS_KEYS & set(path[:-1])}
    roots = set()
    for path in paths.values():
        roots |= {path[: depth + 1] for depth, part in enumerate(path[:-1]) if part in _MODEL_KEYS}
    outermost = [root for root in roots if len(root) == min(map(len, roots))]
    if len(outermost) == 1:
        paths = {key: path for key, path in paths.items() if path[: len(outermost[0])] == outermost[0]}
    levels = zip(*(path[:-1] for path in paths.values()), strict=False)
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, levels)))
    return {".".join(path[shared:]): key for key, path in paths.items()}

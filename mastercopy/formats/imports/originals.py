"""Finding the original fp32 values of rounded weights, in the files that the model was loaded from."""

import re
from collections.abc import Iterable

from torch import Tensor

from mastercopy.checkpoint.precision import rounds_to
from mastercopy.checkpoint.source import Source, View
from mastercopy.errors import CheckpointError


def plain_name(name: str) -> str:
    """Normalise a tensor's name: drop PEFT's wrappers, and rename old BERT's gamma and beta to weight and bias."""
    name = re.sub(r"(^|\.)base_model\.model\.", r"\1", name)
    name = re.sub(r"\.(base_layer|original_module)(?=\.)", "", name)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


def _ending(name: str) -> str:
    """Return the last two components of a tensor's normalised name, such as "q_proj.weight"."""
    return ".".join(plain_name(name).split(".")[-2:])


class Originals:
    """An index of the tensors in `sources`, used to find the tensor that a model's weight was loaded from."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._by_ending: dict[str, list[tuple[Source, str]]] = {}
        for source in sources:
            for name in source.tensors:
                self._by_ending.setdefault(_ending(name), []).append((source, name))

    def candidates(self, name: str) -> list[tuple[Source, str]]:
        """Return (source, name) for each tensor whose name differs from `name` by at most a prefix."""
        name = re.sub(r"\.(modules_to_save\.[^.]+|token_adapter)(?=\.)", "", name)  # PEFT's copies of a layer
        wanted = f".{plain_name(name)}"
        found = []
        for source, stored in self._by_ending.get(_ending(name), []):
            offered = f".{plain_name(stored)}"
            if wanted.endswith(offered) or offered.endswith(wanted):
                found.append((source, stored))
        return found

    def of(self, name: str, rounded: Tensor) -> Tensor | None:
        """Return the first full-precision tensor that matches `name` and rounds to `rounded`, or None."""
        values = (source.read(stored) for source, stored in self.candidates(name) if stored not in source.widened)
        return next((value for value in values if rounds_to(value, rounded.cpu())), None)


class WithOriginals(View):
    """A view of `source` in which tensors upcast from half precision are replaced by their originals in `base`."""

    def __init__(self, source: Source, base: Source) -> None:
        super().__init__(source)
        self._originals = Originals([base])
        self._restored = {name for name in source.widened if self._originals.of(name, source.read(name)) is not None}
        if source.widened and not self._restored:
            raise CheckpointError(
                f"no fp32 tensor of {base.location} rounds to a half-precision one of {source.location}. "
                "Give --base the model that the run started from."
            )
        self.widened = source.widened - self._restored

    def read(self, name: str) -> Tensor:
        value = self.inner.read(name)
        original = self._originals.of(name, value) if name in self._restored else None
        return value if original is None else original

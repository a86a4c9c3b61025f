"""Filling in the frozen tensors that a source lacks."""

from collections.abc import Collection

from torch import Tensor

from mastercopy.sources.base import Source
from mastercopy.sources.views import View


class Completed(View):
    """A view of `source` with the tensors named in `frozen` added from `other`."""

    def __init__(self, source: Source, other: Source, frozen: Collection[str]) -> None:
        super().__init__(source)
        self._other = other
        self.tensors |= {name: other.tensors[name] for name in frozen}
        self.frozen = source.frozen | set(frozen)
        self.widened = (source.widened | other.widened.intersection(frozen)) & self.tensors.keys()

    def read(self, name: str) -> Tensor:
        return (self.inner if name in self.inner.tensors else self._other).read(name)

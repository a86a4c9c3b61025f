"""A source that lacks frozen tensors, completed by those of another."""

from collections.abc import Collection

from torch import Tensor

from mastercopy.sources.base import Source
from mastercopy.sources.views import View


class Completed(View):
    def __init__(self, source: Source, other: Source, frozen: Collection[str]) -> None:
        super().__init__(source)
        self._other = other
        self.tensors |= {name: other.tensors[name] for name in frozen}
        self.frozen = source.frozen | set(frozen)
        self.widened = (source.widened | other.widened.intersection(frozen)) & self.tensors.keys()

    def read(self, name: str) -> Tensor:
        return (self.inner if name in self.inner.tensors else self._other).read(name)

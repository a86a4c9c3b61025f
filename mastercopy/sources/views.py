"""A source with some of its tensors left out or changed."""

from collections.abc import Container, Iterable

from torch import Tensor

from mastercopy.sources.base import Source, TensorInfo


class View(Source):
    """A source that forwards to another, optionally limited to `names`. Subclasses change what is read."""

    def __init__(self, source: Source, names: Container[str] | None = None) -> None:
        vars(self).update(vars(source))  # shares `widened`, which a live source fills as it is read
        self.inner = source
        self.kind = source.kind
        self.is_collective = source.is_collective
        self.tensors = {name: info for name, info in source.tensors.items() if names is None or name in names}
        self.ties = {alias: name for alias, name in source.ties.items() if name in self.tensors}

    def check(self, names: Iterable[str], with_optimizer: bool) -> None:
        self.inner.check(names, with_optimizer)

    def read(self, name: str) -> Tensor:
        return self.inner.read(name)

    def read_moment(self, name: str, key: str) -> Tensor:
        return self.inner.read_moment(name, key)

    def moment_info(self, name: str, key: str) -> TensorInfo:
        return self.inner.moment_info(name, key)._replace(shape=self.tensors[name].shape)

    def attachment(self, name: str) -> bytes | None:
        return self.inner.attachment(name)

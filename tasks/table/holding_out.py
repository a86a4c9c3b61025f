"""Choosing the rows of a table to validate on. Neither `--seed` nor the rows' order changes the choice."""

from collections.abc import Iterable

import numpy as np
import xxhash
from numpy.typing import NDArray

from data_utils.batching import Ids

_SHARE, _MOST = 0.1, 10_000
_QUANTILES = 10

Keys = NDArray[np.uint64]


def key_of(texts: Iterable[str]) -> int:
    """Hash a row's texts. Texts that differ only in case, spaces or their order in a pair count as equal."""
    return xxhash.xxh3_64_intdigest("\0".join(sorted(" ".join(text.casefold().split()) for text in texts)).encode())


def quantile_strata(values: NDArray[np.float64]) -> Ids:
    """Divide numbers into up to ten equally large strata, of at least ten rows each."""
    count = min(_QUANTILES, max(1, len(values) // _QUANTILES))
    return np.searchsorted(np.quantile(values, np.arange(1, count) / count), values)


def held_out(keys: Keys, strata: Ids) -> NDArray[np.bool_]:
    """Mark the rows of a tenth of each stratum's distinct texts: those with the lowest keys.

    A stratum with two or more texts has some on each side. A text in several strata counts for the rarest.
    """
    rarest_first = np.lexsort((strata, np.bincount(strata)[strata]))
    distinct, first = np.unique(keys[rarest_first], return_index=True)
    strata = strata[rarest_first][first]
    sizes = np.bincount(strata)
    counts = np.minimum(np.maximum(np.round(min(_SHARE, _MOST / len(distinct)) * sizes), 1), sizes - 1)
    order = np.argsort(strata, kind="stable")
    places = np.arange(len(order)) - (sizes.cumsum() - sizes)[strata[order]]
    return np.isin(keys, distinct[order][places < counts[strata[order]]])

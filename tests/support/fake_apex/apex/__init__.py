"""An imitation of the two parts of NVIDIA Apex that the product uses, which counts its calls."""

from collections import Counter

calls = Counter()

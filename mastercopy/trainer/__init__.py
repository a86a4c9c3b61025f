"""Exposes the trainer as a package, so that its `utils` and `model` never clash with a user's modules.

In a wheel, this folder holds a copy of the repository's root, with imports rewritten by `hatch_build.py`.
In a checkout, the root's files are imported under this package's name, and their imports are rewritten on load.
"""

import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

PACKAGES = ("arguments", "commands", "data_utils", "engines", "fp16", "model", "mpu", "ops", "tasks", "training")
MODULES = ("finetune_gpt2", "generate_samples", "pretrain_gpt2", "train_utils", "utils")
IS_CHECKOUT = not Path(__file__).with_name("commands").is_dir()
ROOT = Path(__file__).resolve().parents[2 if IS_CHECKOUT else 0]

_NAMES = "|".join(PACKAGES + MODULES)


def qualified(source: str) -> str:
    """Rewrite `from model.x import y` and `import mpu` so that they import from this package."""
    source = re.sub(rf"^( *)from ((?:{_NAMES})[\w.]* import )", r"\1from mastercopy.trainer.\2", source, flags=re.M)
    return re.sub(rf"^( *)import ({_NAMES})$", r"\1from mastercopy.trainer import \2", source, flags=re.M)


class _QualifyingLoader(SourceFileLoader):
    """An import hook for checkouts, which rewrites each trainer module's imports as it is loaded."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def get_code(self, fullname: str) -> CodeType:
        return compile(qualified(self.get_source(fullname) or ""), self.path, "exec", dont_inherit=True)


if IS_CHECKOUT and __package__:  # the wheel's build runs this file as a script
    __path__ = [str(ROOT)]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _QualifyingLoader)

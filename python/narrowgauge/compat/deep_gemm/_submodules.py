"""Lets `import` find a real DeepGEMM's submodules, such as `testing`, under this package's names.

Its second name is `deep_gemm` itself, where a program has put it in sys.modules as that.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from narrowgauge.compat.deep_gemm import _upstream

_PARENT = "narrowgauge.compat."
_PACKAGE = f"{_PARENT}deep_gemm."


class _Forwarder(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.startswith("deep_gemm.") and _upstream.is_displaced():
            return ModuleSpec(fullname, self, loader_state=importlib.import_module(_PARENT + fullname))
        if not fullname.startswith(_PACKAGE):
            return None
        parent_name, _, name = fullname.rpartition(".")
        parent = sys.modules[parent_name]
        # Our functions too: SGLang's fork lets its own be imported as modules, which would replace them.
        if parent.__name__ == parent_name and (name in vars(parent) or PathFinder.find_spec(fullname, path)):
            return None
        return ModuleSpec(fullname, self, loader_state=_upstream.submodule(fullname.removeprefix(_PARENT)))

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        found = sys.modules[module.__name__] = module.__spec__.loader_state
        # Its own submodules too. Importing them one by one would bind each in the real package again, over
        # a function of the same name such as testing.bench.
        for name, child in list(sys.modules.items()):
            if name.startswith(f"{found.__name__}."):
                sys.modules[module.__name__ + name.removeprefix(found.__name__)] = child


def install() -> None:
    # First, or Python would load a second copy of each nested module from the real package's folder.
    sys.meta_path.insert(0, _Forwarder())

"""Lets `import` find a real DeepGEMM's submodules, such as `testing`, under this package's name."""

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
        sys.modules[module.__name__] = module.__spec__.loader_state
        # Its own submodules too. Importing them one by one would bind each in the real package again, over
        # a function of the same name such as testing.bench.
        prefix = f"{module.__name__.removeprefix(_PARENT)}."
        sys.modules.update(
            {_PARENT + name: real for name, real in list(sys.modules.items()) if name.startswith(prefix)}
        )


def install() -> None:
    # First, or Python would load a second copy of each nested module from the real package's folder.
    sys.meta_path.insert(0, _Forwarder())

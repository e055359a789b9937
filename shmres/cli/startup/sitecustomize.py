"""Calls `shmres.torch.install()` once the program has imported torch, and not before.

A program may set CUDA_VISIBLE_DEVICES or OMP_NUM_THREADS first. Every Python that it starts runs
this file too, as a framework's ranks must; one that lacks shmres is left as it is.
"""

import importlib
import importlib.util
import os
import sys
from typing import Any

_LIMITS = os.environ.get("SHMRES_RUN_LIMITS", "{}")


class _AfterTorch:
    is_looking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self.is_looking:
            return None
        self.is_looking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_looking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_install(module: Any) -> None:
                execute(module)
                if importlib.util.find_spec("shmres"):
                    limits = importlib.import_module("json").loads(_LIMITS)
                    importlib.import_module("shmres.torch.installing").install(**limits)

            spec.loader.exec_module = execute_and_install
        return spec


def _give_way() -> None:
    """To the sitecustomize that this one hides, if there is one."""
    sys.path.remove(os.path.dirname(__file__))
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _give_way()

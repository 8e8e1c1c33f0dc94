"""Pack functions and values, with the notebook's classes and helpers that they use, for another process."""

from __future__ import annotations

import importlib
import io
import marshal
import sys
import types
from typing import Any

import cloudpickle

from labkit.errors import UserError

# Slow to import and safe to fork. The fork server imports these once, when a job first needs them.
_PRELOADABLE = ("torch", "transformers", "accelerate", "pandas", "labkit")


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the cell's file name
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
            if type(value) is not types.ModuleType and sys.modules.get(value.__name__) is value:
                # Such as torch.distributed.config, which cloudpickle takes along with any code that has `dist` and `.config`.
                return importlib.import_module, (value.__name__,)
        elif isinstance(value, type | types.FunctionType):
            self.modules.add(str(value.__module__))
        elif "torch" in sys.modules and type(value) is sys.modules["torch"].Tensor and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(self.proto)  # the notebook need not touch CUDA
        return super().reducer_override(value)


def pack(value: Any, what: str) -> tuple[bytes, list[str]]:
    """Return the value's pickle, and the names of the large modules that loading the pickle will import."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except Exception as error:
        raise UserError(
            f"{what} cannot be copied to another process ({error}): "
            "make open files, locks and generators inside the function, and return plain values or tensors."
        ) from error
    return file.getvalue(), sorted(m for m in pickler.modules if m.partition(".")[0] in _PRELOADABLE)

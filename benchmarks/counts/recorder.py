"""Runs a step on meta tensors as if on a GPU, and records its Triton and PyTorch kernel launches."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.counts.flops import kernel_name, matrix_flops
from tilefuse import backends
from tilefuse.kernels.launch import recording

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# These only allocate, or change a tensor's metadata.
_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
# Matmul operator -> the index of its left operand among the arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}


class Recorded(NamedTuple):
    name: str  # "module._kernel" for Triton, "aten.name" for PyTorch
    flops: int  # of matrix products
    bytes: int  # of its tensors, each counted once


class Counts(NamedTuple):
    recorded: list[Recorded]
    peak_bytes: int  # of the tensors that the step allocated

    @property
    def launches(self) -> int:
        return len(self.recorded)

    @property
    def flops(self) -> int:
        return sum(x.flops for x in self.recorded)

    @property
    def bytes(self) -> int:
        return sum(x.bytes for x in self.recorded)

    @property
    def triton_flops(self) -> int:
        return sum(x.flops for x in self.recorded if not x.name.startswith("aten."))


def count(step: Callable[[], object], architecture: str = "sm_90", backend: str = "triton") -> Counts:
    """`step` calls public functions on meta tensors. A PyTorch operator counts as one launch."""
    with (
        mock.patch.object(backends, "_TRITON_DEVICES", ("meta",)),
        backends.backend(backend),
        watch(architecture) as recorder,
    ):
        step()
    return Counts(recorder.recorded, recorder.peak_bytes)


@contextlib.contextmanager
def watch(architecture: str = "sm_90") -> Iterator["_Recorder"]:
    """Records, and leaves the choice of the back end to the ops."""
    with recording(architecture) as pending, _Recorder(pending) as recorder:
        yield recorder
        recorder.collect()


class _Recorder(TorchDispatchMode):
    def __init__(self, pending: list[Any]) -> None:
        super().__init__()
        self.pending, self.recorded = pending, []
        self.live_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.collect()
        keywords = keywords or {}
        if operator.namespace == "tilefuse":
            with self:  # its launcher, which meta tensors would not reach
                return operator._op_dk(torch._C.DispatchKey.CUDA, *arguments, **keywords)
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
            with self:  # inside a launcher, operators such as matmul are not yet decomposed
                return operator._op_dk(_COMPOSITE, *arguments, **keywords)
        result = operator(*arguments, **keywords)
        inputs, outputs = _on_device(arguments, keywords), _on_device(result)
        self._allocate({x.untyped_storage() for x in outputs} - {x.untyped_storage() for x in inputs})
        name = operator.overloadpacket.__name__
        if (inputs or outputs) and not operator.is_view and name not in _NO_LAUNCH:
            flops = 0
            if name in _PRODUCTS:
                left, right = arguments[_PRODUCTS[name] :][:2]
                flops = 2 * left.numel() * right.shape[-1]
            read = [] if name.startswith("new_") or name.endswith("_like") else arguments
            self.recorded.append(Recorded(f"aten.{name}", flops, _bytes(_on_device(read)) + _bytes(outputs)))
        return result

    def collect(self) -> None:
        """Records the Triton launches since the last operator, and releases their tensors."""
        for launch in self.pending:
            tensors = [x for x in tree_leaves(launch.arguments) if isinstance(x, Tensor)]
            if not all(x.is_meta for x in tensors):
                raise RuntimeError(f"{kernel_name(launch)} was given a tensor in the host's memory")
            self.recorded.append(Recorded(kernel_name(launch), matrix_flops(launch), _bytes(tensors)))
        self.pending.clear()

    def _allocate(self, storages: set[torch.UntypedStorage]) -> None:
        for storage in storages:
            self.live_bytes += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _free(self, size: int) -> None:
        self.live_bytes -= size


def _on_device(*trees: Any) -> list[Tensor]:
    return [x for x in tree_leaves(trees) if isinstance(x, Tensor) and x.is_meta]


def _bytes(tensors: list[Tensor]) -> int:
    """Views of one storage count as no more than that storage."""
    views: dict[torch.UntypedStorage, dict[Any, int]] = {}
    for x in tensors:
        views.setdefault(x.untyped_storage(), {})[x.storage_offset(), x.numel()] = x.nbytes
    return sum(min(storage.nbytes(), sum(sizes.values())) for storage, sizes in views.items())

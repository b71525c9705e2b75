"""A whole batch's gradients from the activations of one chunk."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from tilefuse.utils.checks import check_integer

Encoder = Callable[..., Any]


def cached_backward(
    encoders: Encoder | Sequence[Encoder],
    inputs: Sequence[Any],
    loss: Callable[..., Tensor],
    *,
    chunk_size: int | Sequence[int],
    scaler: "torch.amp.GradScaler | None" = None,
) -> Tensor:
    """`loss(*[encoder(x) for encoder, x in zip(encoders, inputs)]).backward()`, a chunk at a time.

    The encoders run on every chunk without a graph, the loss runs once on all their outputs, and then each
    chunk runs again to pass its part of the gradient on. The second run draws the first one's random numbers
    and leaves no trace in the buffers. BatchNorm takes each chunk's own statistics. An encoder in
    DistributedDataParallel reduces its gradients once. For mixed precision, call this inside autocast.

    Args:
        encoders: one for all inputs, or one for each. Each is a module or a module's method, and returns a
            tensor, or a tuple or dict of tensors, with a row for each sample.
        inputs: a list with an entry for each view: a tensor, a tuple of arguments or a dict of keyword
            arguments. Their tensors are cut along the first dimension.
        loss: takes each view's whole output, and returns one number. Its own parameters get gradients too.
        chunk_size: samples in a chunk, for all inputs or for each.
        scaler: scales the gradients, as `scaler.scale(loss).backward()` does.

    Returns:
        The loss, detached and unscaled. The gradients have been added to `.grad`.
    """
    if not isinstance(inputs, (list, tuple)) or not inputs:
        raise TypeError("inputs must be a list with an entry for each view, such as [first, second]")
    if not torch.is_grad_enabled():
        raise RuntimeError("cached_backward computes gradients, so it cannot run under torch.no_grad")
    encoders, sizes = _each("encoders", encoders, len(inputs)), _each("chunk_size", chunk_size, len(inputs))
    views = [_View(index, *parts) for index, parts in enumerate(zip(encoders, inputs, sizes, strict=True))]
    modules = {module for view in views for module in view.module.modules()}
    devices = {x.device for view in views for x in itertools.chain(view.tensors, view.module.parameters())}

    first_buffers = _Buffers(modules)
    outputs = [view.encode(devices) for view in views]
    torch.clear_autocast_cache()  # its copies of the weights were made without a graph
    value = loss(*outputs)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError("loss must return a tensor of one element")
    _backward([value if scaler is None else scaler.scale(value)], None, devices)

    last_buffers, last_random = _Buffers(modules), _RandomState(devices)
    first_buffers.restore()  # some layers, such as spectral normalisation, read what they update
    try:
        views = [view for view in views if any(x.grad is not None for x in view.outputs)]
        for index, view in enumerate(views):
            view.replay(devices, needed_later={x for later in views[index + 1 :] for x in later.replicas})
    finally:
        last_buffers.restore()
        last_random.restore()
    # At once, since the views may come from one graph.
    if pairs := [pair for view in views for pair in view.input_gradients()]:
        _backward([x for x, _ in pairs], [grad for _, grad in pairs], devices)
    return value.detach()


def _each(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, (list, tuple, nn.ModuleList)):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, but inputs has {count}")
    return list(value)


def _backward(roots: list[Tensor], grads: list[Tensor] | None, devices: Iterable[torch.device]) -> None:
    """Backpropagates with autocast off, as a call after the autocast block would."""
    with contextlib.ExitStack() as stack:
        for device in devices:
            if torch.amp.is_autocast_available(device.type):
                stack.enter_context(torch.autocast(device.type, enabled=False))
        torch.autograd.backward(roots, grads)


class _View:
    """One input, in chunks, and its encoder."""

    def __init__(self, index: int, encoder: Encoder, arguments: Any, chunk_size: int) -> None:
        check_integer("chunk_size", chunk_size, least=1)
        module = getattr(encoder, "__self__", encoder)
        if not isinstance(module, nn.Module):
            raise TypeError("an encoder must be a module or a module's method, so that its buffers are known")
        if any(map(nn.parameter.is_lazy, itertools.chain(module.parameters(), module.buffers()))):
            raise ValueError("an encoder has lazy layers that are not yet initialised: call it once first")
        self.encoder, self.module = encoder, module
        self.replicas = [x for x in module.modules() if isinstance(x, DistributedDataParallel)]

        self.leaves, self.structure = tree_flatten(
            dict(arguments) if isinstance(arguments, Mapping) else arguments
        )
        self.tensors = [x for x in self.leaves if isinstance(x, Tensor)]
        if len({x.shape[:1] for x in self.tensors}) != 1 or self.tensors[0].ndim == 0:
            shapes = [tuple(x.shape) for x in self.tensors]
            raise ValueError(f"inputs[{index}] must hold tensors with one first dimension; got {shapes}")
        pieces = [
            [part.detach().requires_grad_(x.requires_grad) for part in x.split(chunk_size)]
            for x in self.tensors
        ]
        self.chunks = list(zip(*pieces, strict=True))
        self.chunk_size = chunk_size
        self.random_states: list[_RandomState] = []
        self.outputs: list[Tensor] = []

    def encode(self, devices: set[torch.device]) -> Any:
        """The whole output, as leaves that will collect the loss's gradient."""
        parts = []
        with torch.no_grad():
            for chunk in self.chunks:
                self.random_states.append(_RandomState(devices))
                # A copy, since an output such as the class token may be a view that holds all the others.
                parts.append(tree_map(torch.clone, self._run(chunk)))
        learns = any(x.requires_grad for x in itertools.chain(self.tensors, self.module.parameters()))
        whole = tree_map(lambda *rows: torch.cat(rows), *parts)
        self.outputs = [x.requires_grad_(learns and x.is_floating_point()) for x in tree_leaves(whole)]
        return whole

    def replay(self, devices: set[torch.device], needed_later: set[DistributedDataParallel]) -> None:
        """Backpropagates each chunk. Replicas that no later view needs reduce their gradients in the last."""
        for index, (chunk, random_state) in enumerate(zip(self.chunks, self.random_states, strict=True)):
            last = index == len(self.chunks) - 1
            reducing = [x for x in self.replicas if last and x not in needed_later]
            rows = slice(index * self.chunk_size, (index + 1) * self.chunk_size)
            random_state.restore()
            with contextlib.ExitStack() as stack:
                for replica in self.replicas:
                    if replica not in reducing:
                        stack.enter_context(replica.no_sync())
                again = zip(tree_leaves(self._run(chunk)), self.outputs, strict=True)
                pairs = [(x, y.grad[rows]) for x, y in again if x.requires_grad and y.grad is not None]
                pairs += [(x, x.new_zeros(()).expand_as(x)) for x in _awaited(reducing)]
                _backward([x for x, _ in pairs], [grad for _, grad in pairs], devices)

    def input_gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        for whole, parts in zip(self.tensors, zip(*self.chunks, strict=True), strict=True):
            if any(x.grad is not None for x in parts):
                yield whole, torch.cat([torch.zeros_like(x) if x.grad is None else x.grad for x in parts])

    def _run(self, chunk: Sequence[Tensor]) -> Any:
        tensors = iter(chunk)
        arguments = self.structure.unflatten(
            [next(tensors) if isinstance(x, Tensor) else x for x in self.leaves]
        )
        if isinstance(arguments, dict):
            output = self.encoder(**arguments)
        else:
            output = self.encoder(*arguments) if isinstance(arguments, tuple) else self.encoder(arguments)
        for x in tree_leaves(output):
            if not isinstance(x, Tensor) or x.shape[:1] != chunk[0].shape[:1]:
                got = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
                raise ValueError(
                    f"an encoder must return a row for each of its {len(chunk[0])} samples; got {got}"
                )
        return output


def _awaited(replicas: Iterable[DistributedDataParallel]) -> Iterator[Tensor]:
    """The parameters that the last backward pass must reach, since DDP reduces once it has heard from all.

    Only the loss or another view may have used some. With find_unused_parameters, DDP keeps track itself.
    """
    for replica in replicas:
        if not replica.find_unused_parameters:
            yield from (x for x in replica.parameters() if x.requires_grad and x.grad is not None)


class _RandomState:
    """The default generators of the CPU and of these devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.host = torch.get_rng_state()
        accelerators = [x for x in devices if x.type not in ("cpu", "meta")]
        self.states = {x: torch.get_device_module(x).get_rng_state(x) for x in accelerators}

    def restore(self) -> None:
        torch.set_rng_state(self.host)
        for device, state in self.states.items():
            torch.get_device_module(device).set_rng_state(state, device)


class _Buffers:
    """The buffers of these modules, which may then be changed in place or replaced."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.saved = [
            (module, name, buffer, buffer.detach().clone())
            for module in modules
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if not any(
                step == 0 and size > 1 for step, size in zip(buffer.stride(), buffer.shape, strict=True)
            )
        ]  # an expanded buffer cannot be written to

    def restore(self) -> None:
        for module, name, buffer, value in self.saved:
            buffer.data.copy_(value)
            setattr(module, name, buffer)

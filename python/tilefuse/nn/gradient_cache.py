"""Gradient caching: a large batch's gradients with the activation memory of one chunk."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tilefuse.utils.checks import check_integer
from tilefuse.utils.private_apis import tree_leaves, tree_map
from tilefuse.utils.snapshots import BufferSnapshot, RandomSnapshot

Encoder = Callable[..., Any]


def cached_backward(
    encoders: Encoder | Sequence[Encoder],
    inputs: Sequence[Any],
    loss: Callable[..., Tensor],
    *,
    chunk_size: int | Sequence[int],
    scaler: "torch.amp.GradScaler | None" = None,
) -> Tensor:
    """Backpropagates a loss over a large batch while holding the activations of only one chunk.

    The gradients are those of `loss(*[encoder(x) for encoder, x in zip(encoders, inputs)]).backward()`.
    The encoders run on every chunk without a graph, and the loss runs once on all their outputs. Each chunk
    then runs again, with a graph, to backpropagate its rows of the outputs' gradient. The second run draws
    the same random numbers as the first, and buffers end as after one run.

    BatchNorm uses each chunk's own statistics. An encoder in DistributedDataParallel all-reduces its
    gradients once. For mixed precision, call this inside autocast.

    Paper: Gao et al., 2021, "Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup".

    Args:
        encoders: one for all inputs, or one for each. Each is a module or a module's method, and returns a
            tensor (B, ...), or a tuple or dict of them. What is no tensor passes through.
        inputs: a list with an entry for each view: a tensor (B, ...), a tuple of arguments or a dict of
            keyword arguments. Their tensors are split along the first dimension, and never changed.
        loss: takes each view's output for the whole batch, and returns a scalar. Its own parameters get
            gradients too.
        chunk_size: the samples in a chunk, for all inputs or for each.
        scaler: scales the gradients, as `scaler.scale(loss).backward()` does.

    Returns:
        The loss, detached and unscaled. The gradients have been added to `.grad`.

    Example:
        >>> import torch, tilefuse
        >>> encoder, views = torch.nn.Linear(8, 4), [torch.randn(64, 8), torch.randn(64, 8)]
        >>> loss = tilefuse.cached_backward(encoder, views, tilefuse.nt_xent, chunk_size=16)
        >>> (expected,) = torch.autograd.grad(tilefuse.nt_xent(*map(encoder, views)), encoder.weight)
        >>> torch.allclose(encoder.weight.grad, expected, atol=1e-5)
        True
    """
    if not isinstance(inputs, (list, tuple)) or not inputs:
        raise TypeError("inputs must be a list with an entry for each view, such as [first, second]")
    if not torch.is_grad_enabled():
        raise RuntimeError("cached_backward computes gradients, so it cannot run under torch.no_grad")
    encoders, sizes = (
        _per_input("encoders", encoders, len(inputs)),
        _per_input("chunk_size", chunk_size, len(inputs)),
    )
    views = [_View(index, *parts) for index, parts in enumerate(zip(encoders, inputs, sizes, strict=True))]
    modules = {module for view in views for module in view.module.modules()}
    devices = {x.device for view in views for x in itertools.chain(view.tensors, view.module.parameters())}

    first_buffers = BufferSnapshot(modules)
    outputs = [view.encode(devices) for view in views]
    torch.clear_autocast_cache()  # its cast weights were made under no_grad
    value = loss(*outputs)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError("loss must return a tensor of one element")
    _backward([value if scaler is None else scaler.scale(value)], None, devices)

    last_buffers, last_random = BufferSnapshot(modules), RandomSnapshot(devices)
    first_buffers.restore()  # some layers, such as spectral normalisation, read what they update
    try:
        views = [view for view in views if any(x.grad is not None for x in view.outputs)]
        for index, view in enumerate(views):
            view.replay(devices, needed_later={x for later in views[index + 1 :] for x in later.replicas})
    finally:
        last_buffers.restore()
        last_random.restore()
    # In one call, since the views may come from one graph.
    if pairs := [pair for view in views for pair in view.input_gradients()]:
        _backward([x for x, _ in pairs], [grad for _, grad in pairs], devices)
    return value.detach()


def _per_input(name: str, value: Any, count: int) -> list[Any]:
    if not isinstance(value, (list, tuple, nn.ModuleList)):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, but inputs has {count}")
    return list(value)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _join(first: Any, *others: Any) -> Any:
    """One output of all the chunks."""
    if isinstance(first, Tensor):
        return torch.cat([first, *others])
    if any(x is not first and x != first for x in others):
        raise ValueError(
            f"an encoder's output that is no tensor must be the same for every chunk; got {first!r}"
        )
    return first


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

        # A tokenizer's output is a Mapping but no dict, and PyTorch would not look inside it.
        self.arguments = tree_map(lambda x: dict(x) if isinstance(x, Mapping) else x, arguments)
        self.tensors = _tensors(self.arguments)
        if len({x.shape[:1] for x in self.tensors}) != 1 or self.tensors[0].ndim == 0:
            shapes = [tuple(x.shape) for x in self.tensors]
            raise ValueError(f"inputs[{index}] must hold tensors with one first dimension; got {shapes}")
        pieces = [
            [part.detach().requires_grad_(x.requires_grad) for part in x.split(chunk_size)]
            for x in self.tensors
        ]
        self.chunks = list(zip(*pieces, strict=True))
        self.chunk_size = chunk_size
        self.random_states: list[RandomSnapshot] = []
        self.outputs: list[Tensor] = []

    def encode(self, devices: set[torch.device]) -> Any:
        """The output for the whole batch, whose gradient the leaf tensors in `outputs` will receive."""
        parts = []
        with torch.no_grad():
            for chunk in self.chunks:
                self.random_states.append(RandomSnapshot(devices))
                # Cloned, since an output such as the class token may be a view of a much larger tensor.
                parts.append(tree_map(_copy, self._run(chunk)))
        needs_grad = any(x.requires_grad for x in itertools.chain(self.tensors, self.module.parameters()))
        whole = tree_map(_join, *parts)
        self.outputs = [x.requires_grad_(needs_grad and x.is_floating_point()) for x in _tensors(whole)]
        return tree_map(_copy, whole)  # the loss may change them in place

    def replay(self, devices: set[torch.device], needed_later: set[DistributedDataParallel]) -> None:
        """Runs each chunk again and backpropagates it.

        A DDP module all-reduces in the last chunk, unless a later view uses it too.
        """
        for index, (chunk, random_state) in enumerate(zip(self.chunks, self.random_states, strict=True)):
            last = index == len(self.chunks) - 1
            reducing = [x for x in self.replicas if last and x not in needed_later]
            rows = slice(index * self.chunk_size, (index + 1) * self.chunk_size)
            random_state.restore()
            with contextlib.ExitStack() as stack:
                for replica in self.replicas:
                    if replica not in reducing:
                        stack.enter_context(replica.no_sync())
                recomputed = zip(_tensors(self._run(chunk)), self.outputs, strict=True)
                pairs = [(x, y.grad[rows]) for x, y in recomputed if x.requires_grad and y.grad is not None]
                pairs += [(x, x.new_zeros(()).expand_as(x)) for x in _parameters_ddp_expects(reducing)]
                _backward([x for x, _ in pairs], [grad for _, grad in pairs], devices)

    def input_gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        for whole, parts in zip(self.tensors, zip(*self.chunks, strict=True), strict=True):
            if any(x.grad is not None for x in parts):
                yield whole, torch.cat([torch.zeros_like(x) if x.grad is None else x.grad for x in parts])

    def _run(self, chunk: Sequence[Tensor]) -> Any:
        tensors = map(torch.clone, chunk)  # an encoder that changes its input must get the same one twice
        arguments = tree_map(lambda x: next(tensors) if isinstance(x, Tensor) else x, self.arguments)
        if isinstance(arguments, dict):
            output = self.encoder(**arguments)
        else:
            output = self.encoder(*arguments) if isinstance(arguments, tuple) else self.encoder(arguments)
        for x in _tensors(output) or [output]:
            if not isinstance(x, Tensor) or x.shape[:1] != chunk[0].shape[:1]:
                got = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
                raise ValueError(
                    f"an encoder must return a row for each of its {len(chunk[0])} samples; got {got}"
                )
        return output


def _parameters_ddp_expects(replicas: Iterable[DistributedDataParallel]) -> Iterator[Tensor]:
    """The parameters that the last backward pass must reach, since DDP all-reduces once all are ready.

    Some may have been used only by the loss or another view. With find_unused_parameters, DDP handles them.
    """
    for replica in replicas:
        if not replica.find_unused_parameters:
            yield from (x for x in replica.parameters() if x.requires_grad and x.grad is not None)

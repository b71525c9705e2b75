"""Times a DREG training step with the fused op, against other implementations and steps with no DREG.

python -m benchmarks.dreg_step [--device cuda] [--no-compile] [--json FILE]
"""

import argparse
import copy
import itertools
import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tilefuse import reference
from tilefuse.bench.allocator import pages_kept
from tilefuse.bench.machine import describe_machine
from tilefuse.bench.runner import checked_device
from tilefuse.bench.timing import time_steps
from tilefuse.chainzrule.base import DREG_STRENGTH
from tilefuse.nn import ChainzRule
from tilefuse.opinfo.core.peers import compiled
from tilefuse.opinfo.dual_stream import full_jacobian, qr_form

CLASSES = 5
TOLERANCE = 1e-4  # of each tensor's norm
FUSED = "DREG, fused"


def by_jvp(x, *parameters):
    """Forward mode, with one pass for all layers: `jacfwd` under `vmap`, in a form that compiles."""

    def jvp(tangent):
        layers = zip(*parameters, strict=True)
        return torch.func.jvp(lambda rows: _activations(rows, layers), (x,), (tangent.expand_as(x),))

    values, jacobians = torch.vmap(jvp, out_dims=(None, 1))(torch.eye(x.shape[1], device=x.device))
    return values[-1], _norms(jacobians)


def by_jacrev(x, *parameters):
    """Reverse mode, with one pass per layer. A shared pass would push zeros through the later layers."""
    layers, jacobians = list(zip(*parameters, strict=True)), []

    def one_layer(row, depth):
        value = _activations(row, layers[:depth])[-1]
        return value, value

    for depth in range(1, len(layers) + 1):
        jacobian, hidden = torch.vmap(torch.func.jacrev(one_layer, has_aux=True), (0, None))(x, depth)
        jacobians.append(jacobian)
    return hidden, _norms(jacobians)


def _activations(row, layers):
    values = []
    for weight, bias, cubic in layers:
        values.append(row := reference.poly(F.linear(row, weight, bias), cubic))
    return values


def _norms(jacobians):
    return torch.stack([jacobian.square().sum((1, 2)) for jacobian in jacobians], dim=1)


BASELINES = {
    "DREG, QR form": qr_form,
    "DREG, plain Jacobian stream": full_jacobian,
    "DREG, `torch.func.jvp`": by_jvp,
    "DREG, `torch.func.jacrev`": by_jacrev,
}


def fused_loss(network, x, labels):
    logits, penalty = network(x, return_penalty=True)
    return F.cross_entropy(logits, labels) + DREG_STRENGTH * penalty


def loss_through(stream):
    def loss(network, x, labels):
        names = "weight", "bias", "coefficients"
        hidden, norms = stream(x, *([getattr(layer, name) for layer in network.layers] for name in names))
        return F.cross_entropy(network.head(hidden), labels) + DREG_STRENGTH * norms.sum(1).mean()

    return loss


def plain_loss(network, x, labels):
    return F.cross_entropy(network(x), labels)


def gradient_penalty_loss(network, x, labels):
    x = x.detach().requires_grad_()
    losses = F.cross_entropy(network(x), labels, reduction="none")
    (gradients,) = torch.autograd.grad(losses.sum(), x, create_graph=True)
    return losses.mean() + DREG_STRENGTH * gradients.square().sum(1).mean()


class Step:
    """Forward, backward and Adam, on its own copy of the network."""

    def __init__(self, network, loss, batch):
        self.network, self.loss, self.batch = copy.deepcopy(network), loss, batch
        self.parameters = list(self.network.parameters())
        # lr=0 costs the same. A real one would overfit the batch and give slow subnormal gradients.
        self.optimizer = torch.optim.Adam(self.parameters, lr=0.0, fused=True)

    def __call__(self):
        self.optimizer.zero_grad()
        loss = self.loss(self.network, *self.batch)
        loss.backward(inputs=self.parameters)
        self.optimizer.step()
        return loss.detach()


def difference(step, other):
    """The largest relative difference between two steps' losses or gradients."""
    ours, theirs = ([x(), *(parameter.grad for parameter in x.parameters)] for x in (step, other))
    return torch.stack([(a - b).norm() / a.norm() for a, b in zip(ours, theirs, strict=True)]).max().item()


def measure(widths, batch_size, device, seconds, with_compiled):
    torch.manual_seed(0)
    batch = torch.randn(batch_size, widths[0]).to(device), torch.randint(CLASSES, (batch_size,)).to(device)
    network = ChainzRule(widths[0], widths[1:], CLASSES).to(device)
    hidden = (x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), nn.ReLU()))
    mlp = nn.Sequential(*hidden, nn.Linear(widths[-1], CLASSES)).to(device)

    baselines = {}
    for name, stream in BASELINES.items():
        baselines[name] = loss_through(stream)
        if with_compiled:
            baselines[f"{name}, compiled"] = compiled(baselines[name])
    losses = {FUSED: fused_loss, **baselines}
    steps = {name: Step(network, loss, batch) for name, loss in losses.items()}
    differences = {name: difference(steps[FUSED], step) for name, step in steps.items() if name != FUSED}
    for name, error in differences.items():
        if not error <= TOLERANCE:
            raise ArithmeticError(f"{name}: its loss or a gradient differs from the fused one by {error:.1e}")

    steps |= {
        "ChainzRule, no penalty": Step(network, plain_loss, batch),
        "MLP, no penalty": Step(mlp, plain_loss, batch),
        "MLP, double-backward gradient penalty": Step(mlp, gradient_penalty_loss, batch),
    }
    for step in steps.values():
        step()
    with pages_kept() as allocator:  # or the baselines would page-fault on each Jacobian
        samples = time_steps(steps, device, seconds)
    times = {}
    for name, rounds in samples.items():
        low, median, high = np.percentile(rounds, [25, 50, 75]).tolist()
        times[name] = {"seconds": median, "spread": (high - low) / median, "rounds": len(rounds)}
    fastest = min(baselines, key=lambda name: times[name]["seconds"])
    return {
        "machine": describe_machine(),
        "device": str(device),
        "allocator": allocator,
        "widths": widths,
        "batch_size": batch_size,
        "largest_difference": max(differences.values()),
        "steps": times,
        "fastest_rival": fastest,
        "speed_up": times[fastest]["seconds"] / times[FUSED]["seconds"],
    }


def markdown(results):
    lines = ["| step | ms | spread | time over the fused step's |", "| --- | ---: | ---: | ---: |"]
    for name, step in results["steps"].items():
        ratio = step["seconds"] / results["steps"][FUSED]["seconds"]
        lines.append(f"| {name} | {1e3 * step['seconds']:.2f} | {step['spread']:.0%} | {ratio:.3g}× |")
    machine, device = results["machine"], torch.device(results["device"])
    hardware = f"{machine['threads']} threads of {machine['cpu']} ({machine['instruction_set']})"
    hardware += f"; {results['allocator']}"
    if device.type == "cuda":
        hardware = machine["gpus"][device.index or 0]
    caption = (
        f"The fused step is **{results['speed_up']:.1f}×** as fast as the fastest plain or `torch.func` step"
        f" ({results['fastest_rival']})."
        f" {'→'.join(map(str, results['widths']))}, batch {results['batch_size']}, float32, {hardware}."
    )
    return "\n".join([*lines, "", caption])


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--widths", type=int, nargs="+", default=[768, 128, 128], help="the input's, then each layer's"
    )
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=3, help="about how long each step is timed")
    parser.add_argument("--no-compile", action="store_true", help="leave out the torch.compile steps")
    parser.add_argument("--json", type=Path, default=Path(__file__).with_name("results") / "dreg_step.json")
    arguments = parser.parse_args(command_line)
    if len(arguments.widths) < 2 or min(*arguments.widths, arguments.batch_size) < 1:
        parser.error("--widths needs an input's and a layer's, and they and --batch-size must be at least 1")
    if not 0 <= arguments.seconds <= 3600:
        parser.error("--seconds must be from 0 to 3600")
    try:
        device = checked_device(arguments.device)
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    results = measure(
        arguments.widths, arguments.batch_size, device, arguments.seconds, not arguments.no_compile
    )
    arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(markdown(results))


if __name__ == "__main__":
    main()

import copy

import pytest
import timm
import torch
from timm.optim import Lars
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tilefuse.methods import Method
from tilefuse.training import Recipe
from tilefuse.training.optimizer import create_optimizer
from tilefuse.training.step import TrainStep


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "aten" and not operator.is_view:
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
@pytest.mark.parametrize("max_gradient_norm", [None, 0.5])
def test_the_steps_are_timms(weight_decay, max_gradient_norm):
    torch.manual_seed(0)
    ours = Method()
    ours.layers = nn.Sequential(nn.Conv2d(3, 50, 3), nn.Linear(4, 5), nn.Linear(5, 2), nn.Linear(2, 2))
    ours.to(memory_format=torch.channels_last).layers[2].weight.data.zero_()
    theirs = copy.deepcopy(ours)
    recipe = Recipe(4, 2.0, weight_decay, 0, max_gradient_norm, optimizer="lars")
    train_step = TrainStep(ours, recipe)
    matrices, others = ([x for x in theirs.parameters() if (x.ndim > 1) == kind] for kind in (True, False))
    groups = [{"params": matrices, "weight_decay": weight_decay, "always_adapt": True}, {"params": others}]
    lars = Lars(groups, 2.0, 0.9)
    for step in range(4):
        for index, (x, y) in enumerate(zip(ours.parameters(), theirs.parameters(), strict=True)):
            gradient = torch.randn_like(x) * (index != 2)  # one is zero, and one is missing in a step
            x.grad, y.grad = (None, None) if (step, index) == (1, 6) else (gradient, gradient.clone())
        train_step.clip()
        train_step.update()
        nn.utils.clip_grad_norm_(theirs.parameters(), max_gradient_norm or torch.inf)
        lars.step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_resnet50_takes_a_fixed_few_operators_whose_operands_are_laid_out_alike():
    with torch.device("meta"):
        model = timm.create_model("resnet50").to(memory_format=torch.channels_last)
    optimizer = create_optimizer(model, Recipe(2, 1.0, optimizer="lars"))
    for x in model.parameters():
        x.grad = torch.empty_like(x)
    optimizer.step()
    with Operators() as operators:
        optimizer.step()
    assert len(operators.calls) <= 20
    (lists,) = (args for operator, args in operators.calls if "addcmul" in str(operator))
    assert all(len({(x.shape, x.stride()) for x in same}) == 1 for same in zip(*lists, strict=True))

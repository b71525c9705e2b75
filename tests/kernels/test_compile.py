"""Every kernel compiles for each architecture and dtype, with the settings that it is launched with."""

import importlib
import itertools
import pkgutil

import pytest
import torch
from torch.utils._pytree import tree_leaves

triton = pytest.importorskip("triton", reason="Triton is not installed")
if triton.knobs.runtime.interpret:
    pytest.skip("TRITON_INTERPRET=1 replaces the compiler", allow_module_level=True)

from tests.kernels.case import float32_precision  # noqa: E402
from tests.kernels.compiler import compile_launch, inspect, translate_launch  # noqa: E402
from tilefuse import kernels  # noqa: E402
from tilefuse.kernels.launch import recording  # noqa: E402
from tilefuse.opinfo import op_infos  # noqa: E402
from tilefuse.opinfo.core.compile_case import ARCHITECTURES, DTYPES  # noqa: E402

SHARED_BYTES = {"sm_80": 163 * 1024, "sm_89": 99 * 1024, "sm_90": 227 * 1024}

CASES = {f"{info.name}-{case.name}": case for info in op_infos() for case in info.compile_cases}


# The widest dtype meets the smallest shared memory. float16 takes the same code paths as bfloat16.
PAIRS = {torch.float32: "sm_89", torch.bfloat16: "sm_90"}


def in_default_run(case, dtype, architecture):
    is_grid = len(case.dtypes) > 1 and len(case.architectures) > 1
    if not is_grid or dtype not in PAIRS:
        return not is_grid
    return architecture == PAIRS[dtype] or PAIRS[dtype] not in case.architectures


def launches_of(case, dtype, architecture):
    with float32_precision("tf32" if case.tf32 else "ieee"), recording(architecture) as launches:
        case.launch(dtype)
    if not case.kernels:
        return launches
    by_name = {launch.kernel.fn.__name__: launch for launch in sorted(launches, key=tensor_count)}
    return [by_name[name] for name in case.kernels]


def tensor_count(launch):
    return sum(isinstance(x, torch.Tensor) for x in tree_leaves(launch.arguments))


def name_of(kernel):
    return f"{kernel.fn.__module__}.{kernel.fn.__name__}"


@pytest.mark.parametrize(
    ("case", "dtype", "architecture"),
    [
        pytest.param(
            case,
            dtype,
            architecture,
            id=f"{name}-{str(dtype).split('.')[1]}-{architecture}",
            marks=() if in_default_run(case, dtype, architecture) else pytest.mark.exhaustive,
        )
        for name, case in CASES.items()
        if not case.frontend_only
        for dtype in case.dtypes
        for architecture in case.architectures
    ],
)
def test_compiles_within_the_gpus_limits(case, dtype, architecture):
    launches = launches_of(case, dtype, architecture)
    assert launches
    for launch in launches:
        binary = inspect(compile_launch(launch, architecture))
        where = f"{name_of(launch.kernel)} with {launch.keywords}: {binary}"
        assert binary.shared_bytes <= SHARED_BYTES[architecture], where
        assert binary.uses_tensor_cores or not binary.multiplies_matrices, where
        assert case.may_spill or binary.spilled_bytes == 0, where
        assert binary.asserts == bool(launch.kernel.debug), where


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.frontend_only])
def test_translates_to_triton_ir(name):
    case = CASES[name]
    for dtype, architecture in itertools.product(case.dtypes, case.architectures):
        launches = launches_of(case, dtype, architecture)
        assert launches
        for launch in launches:
            assert translate_launch(launch, architecture).verify(), name_of(launch.kernel)


@pytest.mark.parametrize("name", CASES)
def test_tuples_nest_as_triton_3_6_needs(name):
    case = CASES[name]
    arguments = [x for launch in launches_of(case, case.dtypes[0], "sm_90") for x in launch.arguments]
    for outer in arguments:
        if isinstance(outer, tuple) and any(isinstance(x, tuple) for x in outer):
            rest = itertools.dropwhile(lambda x: isinstance(x, tuple), outer)
            assert all(x is None for x in rest), type(outer).__name__


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_kernel_has_a_case(dtype, architecture):
    declared = {
        name_of(value)
        for module in pkgutil.iter_modules(kernels.__path__)
        for name, value in vars(importlib.import_module(f"{kernels.__name__}.{module.name}")).items()
        if isinstance(value, triton.JITFunction) and name.endswith("_kernel")
    }
    launched = {
        name_of(launch.kernel)
        for case in CASES.values()
        if not case.frontend_only and dtype in case.dtypes and architecture in case.architectures
        for launch in launches_of(case, dtype, architecture)
    }
    assert launched == declared

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilefuse
from tests.support.calls import Launches, each_sample
from tests.support.process import output_of, run_python
from tilefuse import backends, check


def backends_used(call):
    with Launches() as launches:
        call.results()
    return launches.backends


def expected_backends(backend, call):
    """What `backends_used` gives if `backend` runs every pass of the call."""
    if call.op.startswith("sinkhorn") and (call.op, backend) != ("sinkhorn", "native"):
        # one pass per iteration, and one for the assignment
        return [backend] * (call.arguments.get("iterations", 3) + (call.op == "sinkhorn"))
    if call.op == "siglip_loss" and call.arguments.get("reduction") == "none":
        return [backend] * 3  # the backward pass goes over the tiles again, with each row's own weight
    return [backend] * (2 if call.differentiable() else 1)


def test_a_forced_back_end_runs_every_pass(target, call):
    assert backends_used(call) == (
        [] if target.backend == "reference" else expected_backends(target.backend, call)
    )


@each_sample
def test_cpu_tensors_go_to_the_native_back_end(unforced, sample_name):
    call = check.sample(sample_name)
    assert backends_used(call) == expected_backends("native", call)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_sample
def test_cuda_tensors_go_to_a_gpu_back_end(unforced, sample_name):
    call = check.sample(sample_name).to("cuda")
    assert backends_used(call) in (expected_backends("triton", call), expected_backends("cuda", call))


@pytest.mark.only_on("native", "triton")
def test_the_backward_pass_stays_on_the_back_end_of_the_forward_pass(target):
    loss = check.sample("nt_xent").to(target.device).tracked()()[0]
    with tilefuse.backend("reference"), Launches() as launches:
        loss.backward()
    assert launches.backends == [target.backend]


@each_sample
@pytest.mark.parametrize(
    ("name", "device", "dtype", "cause"),
    [
        ("native", "cpu", torch.float64, "no torch.float64 kernels"),
        ("triton", "cpu", torch.float64, "no torch.float64 kernels"),
        ("native", "meta", torch.float32, "it runs on the CPU"),
        ("triton", "meta", torch.float32, "needs CUDA tensors|not installed"),
        ("cuda", "cpu", torch.float32, "needs CUDA tensors|without a CUDA compiler"),
    ],
    ids=["native-float64", "triton-float64", "native-meta", "triton-meta", "cuda-cpu"],
)
def test_a_forced_back_end_that_cannot_run_a_call_raises(sample_name, name, device, dtype, cause):
    call = check.sample(sample_name).to(device, dtype)
    message = f"'{name}' back end is forced but cannot run {call.op}: .*({cause})"
    with tilefuse.backend(name), pytest.raises(RuntimeError, match=message):
        call()


def test_a_forced_back_end_refuses_transforms():
    z, coefficients = torch.randn(2, 3, 5), torch.randn(5, 4)
    with tilefuse.backend("native"), pytest.raises(RuntimeError, match=r"neither torch\.func transforms"):
        torch.vmap(tilefuse.poly, (0, None))(z, coefficients)


def test_forcing_nests_and_ends_with_its_block_even_on_an_error(unforced):
    with tilefuse.backend("native"):
        with pytest.raises(KeyError), tilefuse.backend("reference"):
            raise KeyError
        assert backends.forced() == "native"
    assert backends.forced() is None


def test_forcing_is_thread_local(monkeypatch):
    monkeypatch.delenv("TILEFUSE_BACKEND", raising=False)
    with tilefuse.backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(backends.forced).result() is None


def test_a_compiled_function_follows_a_change_of_back_end():
    call, graphs = check.sample("poly"), []
    compiled = torch.compile(
        tilefuse.poly, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    for name in ("reference", "native"):
        with tilefuse.backend(name):
            call(compiled)
    torch.compiler.reset()
    assert ["ops.tilefuse.poly" in code for code in graphs] == [False, True]


def test_an_unknown_back_end_is_refused():
    message = "must be one of reference, native, triton, cuda; got 'fast'"
    with pytest.raises(ValueError, match=message), tilefuse.backend("fast"):
        pass
    assert f"TILEFUSE_BACKEND {message}" in run_python("import tilefuse", TILEFUSE_BACKEND="fast").stderr


def test_the_environment_picks_the_back_end_and_caps_the_instruction_set():
    code = (
        "from tilefuse import backends; from tilefuse.backends.native import runtime;"
        "print(backends.forced(), runtime.instruction_set(), *runtime.instruction_sets())"
    )
    printed = output_of(code, TILEFUSE_BACKEND="native", TILEFUSE_ISA="baseline")
    assert printed.split() == ["native", "baseline", "baseline"]

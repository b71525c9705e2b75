"""Private names of torch are used in one module, and the ops work without them."""

import ast
import functools
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import tilefuse
from tests.support.accuracy import assert_same_bits
from tests.support.calls import Launches, ones_backward, reference_of
from tests.support.process import output_of
from tilefuse import check
from tilefuse.utils import private_apis

PACKAGE = Path(tilefuse.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@functools.cache
def private_members():
    """Those of the torch objects that tilefuse handles, which a variable of any name may hold."""
    library = torch.library.Library("tilefuse", "FRAGMENT")
    objects = torch.empty(0), nn.MultiheadAttention(1, 1), torch.ops.tilefuse.poly.default, library
    names = {name for x in objects for name in dir(x) if is_private(name)}
    return names - {"_load_from_state_dict"}  # torch documents it as the method for subclasses to override


def private_uses(source):
    """The private names of torch in this source text."""
    nodes, found, from_torch = list(ast.walk(ast.parse(source))), [], set()
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if path.partition(".")[0] == "torch":
                    from_torch.add(alias.asname or alias.name.partition(".")[0])
                    found += filter(is_private, path.split("."))
    stored = [x for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)]
    own = {x.attr for x in stored if ast.unparse(x.value) == "self"}
    own |= {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner, name = node.value, node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            owner, name = node.args[0], str(getattr(node.args[1], "value", ""))
        else:
            continue
        owner_is_torch = ast.unparse(owner).partition(".")[0] in from_torch
        if is_private(name) and (owner_is_torch or name in private_members() - own):
            found.append(name)
    return found


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch._C.anything()",
        "from torch.utils._pytree import tree_map",
        "from torch.autograd import forward_ad as ad; ad._current_level",
        "operator._schema",
        "x._version",
        "getattr(layer, '_reset_parameters', None)",
    ],
)
def test_the_scan_finds_a_private_name(source):
    assert private_uses(source)


def test_no_other_source_file_uses_a_private_name_of_torch():
    paths = {*PACKAGE.rglob("*.py"), *(PACKAGE / "kernels").rglob("*.py")}  # rglob does not follow the link
    uses = {path.relative_to(PACKAGE).as_posix(): private_uses(path.read_text("utf-8")) for path in paths}
    assert uses.pop("utils/private_apis.py")
    assert {(file, name) for file, names in uses.items() for name in names} == set()


def test_this_release_of_torch_needs_no_fallback():
    """A failure here means slower calls, not wrong ones."""
    missing = {name for name, found in private_apis.FOUND.items() if not found}
    assert missing <= (set() if torch.version.cuda else {"torch._C._cuda_getCurrentRawStream"})


def results_of_all_samples():
    return {name: check.sample(name).results() for name in check.SAMPLES}


def check_fallbacks(expected_path):
    """Runs in a process that has imported tilefuse with the private names hidden."""
    with Launches() as launches:
        results_of_all_samples()
    assert set(launches.backends) == {"native"}
    assert_same_bits(results_of_all_samples(), torch.load(expected_path))

    call = check.sample("nt_xent").tracked()
    compiled = torch.compile(tilefuse.nt_xent, fullgraph=True, backend="aot_eager")
    assert_close(call.results(compiled), call.results())
    with pytest.raises(RuntimeError, match="has no derivative"):
        ones_backward(call, create_graph=True)[0].sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        call = check.sample("dual_stream")
        assert call()[0].dtype == call(reference_of(call))[0].dtype

    def transformed(koleo, x):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(koleo(forward_ad.make_dual(x[0], x[1]))).tangent
        return tangent, torch.vmap(koleo)(x), torch.func.grad(koleo)(x[0])

    x = torch.randn(2, 6, 4)
    assert_same_bits(transformed(tilefuse.koleo, x), transformed(tilefuse.reference.koleo, x))

    encoder = nn.Linear(4, 3)
    tilefuse.cached_backward(encoder, [(x[0],), {"input": x[1]}], tilefuse.nt_xent, chunk_size=4)
    expected = torch.autograd.grad(tilefuse.nt_xent(*encoder(x)), encoder.weight)[0]
    assert_close(encoder.weight.grad, expected)

    pair = namedtuple("Pair", "first second")
    tree = private_apis.tree_map(max, {"a": pair(1, [5]), "b": 3}, {"b": 4, "a": pair(2, [0])})
    assert (tree["a"].second, private_apis.tree_leaves(tree)) == ([5], [2, 5, 4])
    assert isinstance(nn.BatchNorm2d(1), private_apis.BATCH_NORM)
    values = [torch.ones(2)]
    private_apis.foreach_lerp_(values, [torch.zeros(2)], 0.25)
    assert values[0].tolist() == [0.75, 0.75]
    private_apis.assert_async(torch.tensor(True), "holds")
    with pytest.raises(RuntimeError, match="fails"):
        private_apis.assert_async(torch.tensor(False), "fails")


def test_the_ops_work_with_every_private_name_hidden(unforced, tmp_path):
    torch.save(results_of_all_samples(), tmp_path / "expected.pt")
    # torch needs these names itself, so they are hidden only while private_apis looks them up.
    code = f"""
import functools, importlib.util, sys, torch
torch.set_num_threads({torch.get_num_threads()})
hidden = []
for name in {[name for name, found in private_apis.FOUND.items() if found]}:
    _, *path, attribute = name.split(".")
    owner = functools.reduce(getattr, path, torch)
    hidden.append((owner, attribute, getattr(owner, attribute)))
    delattr(owner, attribute)
spec = importlib.util.spec_from_file_location({private_apis.__name__!r}, {private_apis.__file__!r})
module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
for owner, attribute, value in hidden:
    setattr(owner, attribute, value)

from tests.test_private_apis import check_fallbacks, private_apis
check_fallbacks({str(tmp_path / "expected.pt")!r})
print(set(private_apis.FOUND.values()))
"""
    assert output_of(code, TILEFUSE_BACKEND=None).split() == ["{False}"]


def test_bfloat16_support_is_found_without_the_public_query(monkeypatch):
    expected = private_apis.cpu_has_avx512_bf16()
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    monkeypatch.setattr(private_apis, "_has_avx512_bf16", lambda: not expected)
    assert private_apis.cpu_has_avx512_bf16() != expected

"""Every op has an `OpInfo`, and adding its file is enough for everything that reads one."""

import pickle
from pathlib import Path

import pytest

import tilefuse
from tests.support.process import output_of
from tilefuse import check, opinfo
from tilefuse.opinfo.core import Target

WITHOUT_KERNELS = {"random_masking", "info_nce_bound"}
INFOS = opinfo.op_infos()

NEW_OP = """
from dataclasses import replace

from tilefuse.opinfo import poly

INFO = replace(
    poly.INFO,
    name="a_new_op",
    samples={"a_new_op": poly.poly_call},
    benchmarks=[replace(case, op="a_new_op") for case in poly.INFO.benchmarks],
    sweep={"a_new_op": poly.INFO.sweep["poly"]},
    kernel_flops={"a_new_op._kernel": lambda grid: 7},
)
"""
LAST_OF_EACH_READER = """
import tilefuse.opinfo
tilefuse.opinfo.__path__.append({folder!r})

from benchmarks import growth, sweep
from benchmarks.counts import flops
from tilefuse import bench, check

benchmarked = [case.op for case in bench.select_cases()]
for names in (check.SAMPLES, benchmarked, sweep.CASES, growth.CASES, flops._FORMULAS):
    print(list(names)[-1])
"""


@pytest.mark.parametrize("op", sorted(set(tilefuse.reference.__all__) - WITHOUT_KERNELS))
def test_every_public_op_has_one_description(op):
    described = [info for info in INFOS if op in info.samples]
    assert len(described) == 1, f"describe it in tilefuse/opinfo/{op.rstrip('_')}.py"
    assert described[0].sweep


def test_each_description_is_in_the_file_named_after_its_op():
    files = Path(opinfo.__file__).parent.glob("[a-z]*.py")
    assert sorted(info.name.rstrip("_") for info in INFOS) == sorted(file.stem for file in files)


@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.name)
def test_a_descriptions_names_are_consistent(info):
    assert {case.op for case in [*info.benchmarks, info.growth(1)]} == {info.name}
    assert [check.sample(name).op for name in info.samples] == [x.partition("-")[0] for x in info.samples]
    assert info.interpreter_sizes.keys() <= info.samples.keys()
    assert len({case.name for case in info.compile_cases}) == len(info.compile_cases)


def test_a_new_file_is_found_and_comes_last(tmp_path):
    (tmp_path / "a_new_op.py").write_text(NEW_OP)
    last = output_of(LAST_OF_EACH_READER.format(folder=str(tmp_path))).split()
    assert last == ["a_new_op"] * 4 + ["a_new_op._kernel"]


@pytest.mark.parametrize(
    ("old_name", "cls"), [("tilefuse.bench.case\nTarget", Target), ("tilefuse.check.call\nCall", check.Call)]
)
def test_pickles_of_earlier_releases_find_their_classes(old_name, cls):
    assert pickle.loads(f"c{old_name}\n.".encode()) is cls

import importlib
import re
import sys
import tomllib

import pytest

from tests.support.process import ROOT, output_of
from tilefuse.utils.extras import OTHER_EXTRAS, TRAIN_MODULES, train_extra

HIDE_THE_EXTRA = f"""
import sys
from importlib.machinery import PathFinder

class WithoutTheExtra(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {sorted(TRAIN_MODULES)} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutTheExtra
"""


def test_without_the_extra_the_ops_run_and_every_other_import_names_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HIDE_THE_EXTRA, encoding="utf-8")
    script = "import runpy; runpy.run_path('scripts/without_extra.py')"
    assert "name the extra" in output_of(script, PYTHONPATH=str(tmp_path))


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    message = r"^timm is missing; install the train extra: pip install 'tilefuse\[train\]'$"
    with pytest.raises(ModuleNotFoundError, match=message) as caught, train_extra(), train_extra():
        importlib.import_module("timm")
    assert caught.value.name == "timm"


@pytest.mark.parametrize(("module", "extra"), OTHER_EXTRAS.items())
def test_another_extras_package_names_that_extra(module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf"'tilefuse\[{extra}\]'"), train_extra():
        importlib.import_module(module)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert module.replace("_", "-") in " ".join(project["optional-dependencies"][extra])


@pytest.mark.parametrize("module", ["absent", "rich.absent"])
def test_an_import_error_unrelated_to_the_extra_is_unchanged(module):
    with pytest.raises(ModuleNotFoundError, match=f"^No module named '{module}'$"), train_extra():
        importlib.import_module(module)


def test_train_modules_matches_the_extra_in_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    packages = {re.match(r"[\w-]+", line)[0] for line in project["optional-dependencies"]["train"]}
    modules = {"pillow": "PIL", "scikit-learn": "sklearn", "xgboost-cpu": "xgboost"}
    assert {modules.get(name, name.replace("-", "_")) for name in packages} == TRAIN_MODULES

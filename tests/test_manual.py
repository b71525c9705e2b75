"""The manual's code runs, its commands exist, and its reference covers the public modules."""

import importlib.util
import itertools
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import typer

from tests.compatibility.interface import DOCUMENTED, MODULES
from tests.support.process import ROOT
from tilefuse.cli import main
from tilefuse.cli.app import app
from tilefuse.encoders import create_encoder, save_encoder
from tilefuse.methods import METHODS, settings_for

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# The pages run as written, but for these replacements, which keep them quick and offline.
SHORTCUTS = {
    "--minutes 5": "--steps 2 --batch-size 16 --image-size 32",
    "--seeds 6": "--seeds 2 --trials 1",
    "facebook/dinov2-small": "local-encoder",
    "resnet18.a1_in1k": "local-encoder",
}


def shell_commands(block):
    """The words of each command in a shell block."""
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]


def commands_in(page):
    """The commands in a page's shell blocks and inline code."""
    text = page.read_text(encoding="utf-8")
    blocks = [block for language, block in FENCED_BLOCK.findall(text) if language == "sh"]
    inline = re.findall(r"`((?:tilefuse|python -m) [^`]+)`", FENCED_BLOCK.sub("", text))
    return [words for block in blocks + inline for words in shell_commands(block) if words]


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a page's Python blocks and tilefuse commands in order, and returns the Python variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")  # some releases look for updates on import
    torch.manual_seed(0)

    def run(page, *, shell=True):
        text = (ROOT / page).read_text(encoding="utf-8")
        for written, quick in SHORTCUTS.items():
            text = text.replace(written, quick)
        variables = {"__name__": __name__}
        for language, block in FENCED_BLOCK.findall(text):
            if language == "python":
                exec(compile(block, page, "exec"), variables)
            elif language == "sh" and shell:
                for program, *arguments in shell_commands(block):
                    assert program == "tilefuse"
                    assert main(arguments) == 0, arguments
        return variables

    return run


def test_swapping_a_loss(follow):
    variables = follow("docs/tutorials/swap-a-loss.md", shell=False)  # its one command is a benchmark
    trainer = variables["trainer"]
    assert trainer.global_step == 10
    assert trainer.callback_metrics["loss"] < np.log(59)  # chance, among a batch's 59 other views


def test_from_photographs_to_embeddings(follow):
    save_encoder(create_encoder("resnet_32px", 32), "local-encoder")
    variables = follow("docs/tutorials/embeddings.md")
    saved = np.load("embeddings.npz")
    assert saved["embeddings"].shape == (120, 384)
    assert sorted(Path("photos", x) for x in saved["names"]) == sorted(Path("photos").rglob("*.jpg"))
    assert variables["nearest"][0, 0] == 0
    assert torch.cosine_similarity(variables["embedding"], variables["embeddings"][:1]) > 0.99


def test_tracking(follow, capsys):
    save_encoder(create_encoder("resnet_stride8", 64), "local-encoder")
    variables = follow("docs/tutorials/track.md")
    first, last = map(int, re.findall(r"centre is at x = (\d+)", capsys.readouterr().out))
    assert first - last == pytest.approx(44, abs=16)  # the camera's pan, to two feature cells
    assert variables["keypoints"][0] == pytest.approx([155 - 44, 110], abs=8)
    assert Path("tracked/overlay.mp4").exists()


def test_fitting_a_table(follow):
    variables = follow("docs/tutorials/fit-a-table.md")
    predicted = list(variables["predictions"]["prediction"])
    assert predicted == list(pd.read_excel("predictions.xlsx", engine="openpyxl")["prediction"])
    assert (variables["wines"]["cultivar"][:10] == predicted).sum() >= 9
    assert Path("study/margins.png").exists()


def test_training_your_own_method(follow):
    summary = follow("docs/training.md", shell=False)["summary"]
    last_line = json.loads(Path("runs/matching/log.jsonl").read_text().splitlines()[-1])
    assert summary.steps == last_line["step"] == 20
    assert last_line["weight_norm"] > 0
    assert (summary.encoder / "model.safetensors").exists()


def test_the_readme_and_the_views_page(follow):
    assert follow("README.md", shell=False)["a"].shape == (4096, 128)
    assert follow("docs/views.md")["second"].shape == (8, 3, 224, 224)


def check_command(arguments):
    """Finds the subcommand and parses its options, without running it."""
    command = typer.main.get_command(app)
    while arguments and hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    if not arguments:  # the page only names the command
        return
    if "--config" in arguments:  # the file would be read
        arguments = ["simclr", *(x for x in arguments if x not in ("--config", "FILE") and ".toml" not in x)]
    values = command.make_context(command.name, arguments.copy()).params
    if command.name == "train":
        settings = settings_for(values["method"], values["preset"] or "tiny")
        for flag, value in itertools.pairwise(arguments):
            assert flag != "--set" or hasattr(settings, value.partition("=")[0]), value


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_commands_exist(page):
    for words in commands_in(page):
        if re.search(r"\b(COMMAND|METHOD|NAME)\b", " ".join(words)):  # a placeholder
            continue
        if "tilefuse" in words:
            check_command(words[words.index("tilefuse") + 1 :])
        elif words[:2] == ["python", "-m"] and words[2].startswith("benchmarks."):
            assert importlib.util.find_spec(words[2]), words
        elif words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(encoding="utf-8"), words


def test_a_wrong_command_is_caught():
    with pytest.raises(Exception, match="No such option"):
        check_command(["train", "simclr", "--hours", "1"])
    with pytest.raises(AssertionError, match="mask_ratio"):
        check_command(["train", "simclr", "--set", "mask_ratio=0.5"])


def test_the_reference_covers_the_public_modules_and_every_methods_settings():
    text = "".join(page.read_text(encoding="utf-8") for page in (DOCS / "reference").glob("*.md"))
    settings = {type(presets["tiny"]) for presets in METHODS.values()}
    expected = {*MODULES, *DOCUMENTED, *(f"{cls.__module__}.{cls.__name__}" for cls in settings)}
    assert expected <= set(re.findall(r"^::: (\S+)$", text, re.MULTILINE))

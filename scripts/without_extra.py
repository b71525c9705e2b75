"""A user's script, which check_install.sh runs and type-checks where tilefuse is installed with no extra."""

import subprocess
import sys
from typing import assert_type

import torch

import tilefuse
from tilefuse.nn import NTXentLoss

ADVICE = "pip install 'tilefuse[train]'"
NEED_THE_EXTRA = [
    "from tilefuse.chainzrule import ChainzRuleClassifier",
    "from tilefuse.chainzrule.study import study",
    "from tilefuse.chainzrule.tables import TableModel",
    "from tilefuse.chainzrule.text import embed; embed(['a'], cache=False)",
    "from tilefuse.curation import deduplicate",
    "from tilefuse.data import open_data",
    "from tilefuse.demo import run",
    "from tilefuse.encoders import load_encoder",
    "from tilefuse.evaluation import evaluate",
    "import numpy, tilefuse.hha; tilefuse.hha.encode_hha(numpy.ones((8, 8)), field_of_view=70)",
    "from tilefuse.methods import SimCLR",
    "from tilefuse.tracking import track",
    "from tilefuse.training import pretrain; pretrain('simclr', 'photos', 'run')",
]


def wrong_argument(a: torch.Tensor) -> None:
    """Never called. If mypy saw no types, it would report this comment as unused."""
    tilefuse.nt_xent(a, temperature="warm")  # type: ignore[arg-type]


a, b = torch.randn(2, 64, 32)
loss = assert_type(tilefuse.nt_xent(a, b, temperature=0.1), torch.Tensor)
torch.testing.assert_close(loss, tilefuse.reference.nt_xent(a, b, temperature=0.1))
torch.testing.assert_close(loss, NTXentLoss(temperature=0.1)(a, b))

messages = {}
for statement in NEED_THE_EXTRA:
    try:
        exec(statement)
        messages[statement] = "no error"
    except ImportError as error:
        messages[statement] = str(error)
command = subprocess.run([sys.executable, "-m", "tilefuse", "demo"], capture_output=True, text=True)
messages["tilefuse demo"] = command.stderr

if unnamed := [f"{cause}: {message}" for cause, message in messages.items() if ADVICE not in message]:
    sys.exit("\n  ".join(["These do not name the train extra:", *unnamed]))
print(f"The ops run, and {len(NEED_THE_EXTRA)} imports and the command name the extra.")

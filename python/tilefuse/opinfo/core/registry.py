"""Finds the `OpInfo` of every module in `tilefuse.opinfo`."""

import importlib
import pkgutil
from collections.abc import Sequence

from tilefuse.opinfo.core.info import OpInfo

# Keeps the rows of published reports in place. An op that is not listed follows these, in order of name.
_REPORT_ORDER = (
    *("nt_xent", "info_nce", "affinity_readout"),
    *("masked_mse", "gather_tokens", "embed_visible", "scatter_tokens"),
    *("poly", "dual_stream", "clip_loss"),
    *("dino_loss", "dino_head_loss", "ibot_loss", "ibot_head_loss", "koleo", "sinkhorn", "ema_update_"),
    *("knn", "propagate_labels", "render_views", "siglip_loss", "supcon"),
)

# Not functools.cache, which torch.compile ignores: it would trace the imports when it compiles a `Call`.
_INFOS: dict[str, OpInfo] = {}


def _discover() -> dict[str, OpInfo]:
    if not _INFOS:
        package = importlib.import_module("tilefuse.opinfo")
        modules = [module.name for module in pkgutil.iter_modules(package.__path__) if not module.ispkg]
        infos = [importlib.import_module(f"tilefuse.opinfo.{module}").INFO for module in modules]
        _INFOS.update({info.name: info for info in infos})
    return _INFOS


def op_infos(first: Sequence[str] = ()) -> list[OpInfo]:
    """Every op's description, in the order of the reports. The ops named in `first` lead."""
    infos = _discover()
    return [infos[name] for name in dict.fromkeys([*first, *_REPORT_ORDER, *sorted(infos)])]


def info_of(op: str) -> OpInfo | None:
    """The description with a sample of this public function, or None if it has no kernels."""
    for info in _discover().values():
        if op in info.samples:
            return info
    return None

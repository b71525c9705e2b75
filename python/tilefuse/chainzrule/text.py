"""Texts as vectors, from a frozen sentence-transformers encoder, with each vector cached on disk."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilefuse.utils.extras import train_extra

with train_extra():
    from tilefuse.utils.devices import find_device

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# Its vector tells one encoder from another of the same name. Saved models hold it, so it must not change.
PROBE = "A quick look at 12 tables, and what they say."
_CHUNK = 512  # texts to a transaction: the most that an interruption loses


def embed(
    texts: Iterable[str],
    encoder: str | os.PathLike[str] = DEFAULT_ENCODER,
    *,
    device: str | torch.device = "auto",
    cache: bool | str | os.PathLike[str] = True,
    progress: Callable[[int, int], None] | None = None,
) -> np.ndarray:
    """The texts' vectors, float32 (N, D). The encoder is a hub name or a folder; none of its code is run.

    `cache` is a folder, True for the user's cache folder, or False. Only new texts are encoded, and with
    none the encoder is not loaded. `progress` gets the number of new texts done, and their total.
    """
    if isinstance(texts, str):
        raise TypeError("texts must be a sequence of strings; got one string")
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"texts must be strings; texts[{index}] is {text!r}")
    device = find_device(device)
    name = os.path.expanduser(encoder)
    wanted = list(dict.fromkeys([PROBE, *texts]))
    with _opened(cache, name) as store:
        vectors = _look_up(store, wanted)
        if len(vectors) < len(wanted):
            model = _load(name, device)
            probe = _encode(model, [PROBE])[0]
            if PROBE not in vectors or not same_encoder(vectors[PROBE], probe):  # the hub has new weights
                vectors = {PROBE: probe}
                with store:
                    if not same_encoder(_look_up(store, [PROBE]).get(PROBE, probe), probe):
                        store.execute("DELETE FROM vectors")
                    _insert(store, vectors)
            new = sorted((x for x in wanted if x not in vectors), key=len)  # like lengths need little padding
            for start in range(0, len(new), _CHUNK):
                if progress is not None:
                    progress(start, len(new))
                chunk = new[start : start + _CHUNK]
                encoded = dict(zip(chunk, _encode(model, chunk), strict=True))
                with store:
                    _insert(store, encoded)
                vectors |= encoded
    return np.array([vectors[x] for x in texts], np.float32).reshape(len(texts), len(vectors[PROBE]))


def same_encoder(probe: np.ndarray, other: np.ndarray) -> bool:
    """Whether two vectors of `PROBE` differ by no more than two devices' rounding."""
    return probe.shape == other.shape and bool(np.linalg.norm(probe - other) <= 5e-3 * np.linalg.norm(probe))


def _load(name: str, device: torch.device) -> Any:
    with train_extra():
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging

    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # it would cut through the caller's own output
    try:
        return SentenceTransformer(name, device=str(device), trust_remote_code=False).float().eval()
    except Exception as error:  # the hub, the tokenizers and safetensors each have their own classes
        raise ValueError(f"cannot load the text encoder {name}: {' '.join(str(error).split())}") from error
    finally:
        if bars:
            logging.enable_progress_bar()


def _encode(model: Any, texts: list[str]) -> np.ndarray:
    vectors = np.asarray(model.encode(texts, show_progress_bar=False), np.float32)
    if not np.isfinite(vectors).all():
        raise ValueError("the text encoder gave a vector that is not finite")
    return vectors


@contextlib.contextmanager
def _opened(cache: bool | str | os.PathLike[str], encoder: str) -> Iterator[sqlite3.Connection]:
    """An encoder's own database. SQLite's transactions make it safe against a kill and a second process."""
    path: Path | str = ":memory:"
    if cache is not False:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = home / "tilefuse" / "text" if cache is True else Path(cache).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{_digest(_identity(encoder)).hex()[:32]}.sqlite"
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=120)) as store:
            store.execute("CREATE TABLE IF NOT EXISTS vectors (text BLOB PRIMARY KEY, vector BLOB)")
            yield store
    except sqlite3.Error as error:
        raise OSError(
            f"cannot use the cache of text vectors {path}: {error}; it is safe to delete"
        ) from error


def _identity(encoder: str) -> str:
    """A hub name, or the state of a folder's files."""
    if not os.path.isdir(encoder):
        return encoder
    states = [
        (str(file), file.stat().st_size, file.stat().st_mtime_ns, file.stat().st_ctime_ns)
        for file in sorted(Path(encoder).resolve().rglob("*"))
        if file.is_file() and ".sqlite" not in file.name
    ]
    return repr(states)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def _look_up(store: sqlite3.Connection, texts: list[str]) -> dict[str, np.ndarray]:
    found = {}
    for text in texts:
        for (vector,) in store.execute("SELECT vector FROM vectors WHERE text = ?", [_digest(text)]):
            found[text] = np.frombuffer(vector, "<f4")
    return found


def _insert(store: sqlite3.Connection, vectors: dict[str, np.ndarray]) -> None:
    rows = [(_digest(text), vector.astype("<f4").tobytes()) for text, vector in vectors.items()]
    store.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)

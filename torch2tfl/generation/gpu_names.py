"""Other names for the caches in a bundle for the GPU.

LiteRT-LM's GPU backend binds a tensor named `kv_cache_*` directly to its kernels, and swaps two buffers for it at each
call. Meanwhile a thread is still recording the commands of a later call, which so may get the wrong buffer, and lose
tokens from the cache. `k_cache_*` and `v_cache_*` are caches to it too, but are copied in and out, which is safe.
"""

import mmap
from collections.abc import Iterable
from pathlib import Path

# Each pair is of one length, so that a file is patched where it lies. The runtime wants some names of both kinds.
_NAMES = {
    b"kv_cache_k_": b"k_cache_kv_",
    b"kv_cache_v_": b"v_cache_kv_",
    b"kv_cache_c_conv": b"k_cache_cc_conv",
    b"kv_cache_c_recurrent": b"v_cache_cc_recurrent",
}


def give_gpu_names(model: Path) -> None:
    _replace(model, _NAMES.items())


def give_usual_names(model: Path) -> None:
    _replace(model, ((new, old) for old, new in _NAMES.items()))


def _replace(model: Path, pairs: Iterable[tuple[bytes, bytes]]) -> None:
    with model.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as data:
        for old, new in pairs:
            at = 0
            while (at := data.find(old, at)) >= 0:
                data[at : at + len(new)] = new

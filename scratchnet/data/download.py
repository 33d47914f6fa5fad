"""Fetches the full MNIST from torchvision's mirrors, keeping whatever is already whole."""

import gzip
import hashlib
import http.client
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.request import urlopen

from ..plumbing.errors import InputError, require
from ..plumbing.files import require_writable, write_atomically

PATIENCE = 20  # seconds without a byte
MOST_BYTES = 20_000_000  # twice the largest file


def _fetch(mirrors: Sequence[str], name: str, md5: str) -> bytes:
    failures = []
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{name}"
        try:
            with urlopen(url, timeout=PATIENCE) as response:
                content: bytes = response.read(MOST_BYTES)
            whole = hashlib.md5(content, usedforsecurity=False).hexdigest() == md5
            require(whole, "what came is cut off or another file: its MD5 sum is wrong")
            return content
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"{url}: {error}")
    raise InputError("could not download " + "; ".join(failures))


def download(
    folder: Path, mirror: str | None = None, progress: Callable[[int, int], None] | None = None
) -> Path:
    """Leaves the files, packed and unpacked, in `folder/MNIST/raw` as torchvision does."""
    raw = Path(folder) / "MNIST" / "raw"
    require_writable(raw / "file")
    web = mirror is None or mirror.startswith(("http://", "https://"))
    require(web, f"the mirror must be an http or https URL, not {mirror!r}")
    from torchvision.datasets import MNIST
    from torchvision.datasets.utils import check_integrity

    for done, (name, md5) in enumerate(MNIST.resources, 1):
        packed, unpacked = raw / name, raw / name.removesuffix(".gz")
        if not check_integrity(packed, md5):
            write_atomically(packed, _fetch([mirror] if mirror else MNIST.mirrors, name, md5))
        content = gzip.decompress(packed.read_bytes())
        if not unpacked.is_file() or unpacked.read_bytes() != content:
            write_atomically(unpacked, content)
        if progress:
            progress(done, len(MNIST.resources))
    return raw

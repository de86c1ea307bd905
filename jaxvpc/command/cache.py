"""JAX's compilation cache, in a private folder."""

import hashlib
import os
import platform
import re
from pathlib import Path

import jaxlib
import platformdirs

from jaxvpc._numerics import unstable


def _processor() -> str:
    """A digest of the processor's features. Machine code from a shared home folder may not run on this one."""
    listing = Path("/proc/cpuinfo")
    text = listing.read_text() if listing.exists() else ""
    lines = sorted(set(re.findall(r"^(?:model name|flags|Features|CPU part)\b.*", text, re.M)))
    return hashlib.sha256(repr((platform.machine(), lines or platform.processor())).encode()).hexdigest()[:12]


def _private_folder() -> str | None:
    """The cache's folder. What is loaded from it is run, so this is None unless the folder is the user's alone."""
    root = platformdirs.user_cache_path("jaxvpc", appauthor=False)
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        status = root.stat()
    except OSError:
        return None
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o077):
        return None
    return str(root / f"jaxlib-{jaxlib.__version__}-{_processor()}")


def use_cache() -> None:
    """Keep compiled code for the next run. A folder that the user has set for JAX stands."""
    unstable.use_compilation_cache(_private_folder)

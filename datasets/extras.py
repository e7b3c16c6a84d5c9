"""Libraries that only some users need."""

import re
import shlex
from importlib.metadata import requires
from importlib.util import find_spec

from metaloom.errors import InputError


def require_extra(extra: str, module: str) -> None:
    """Imports nothing, so it is quick enough for checking a config."""
    if find_spec(module) is None:
        # The packages themselves, because that works however metaloom was installed.
        listed = (line.partition(";") for line in requires("metaloom") or ())
        packages = [name.strip() for name, _, marker in listed if re.search(f"extra == .{extra}.$", marker)]
        raise InputError(f"this needs the `{extra}` extra. Run: pip install {shlex.join(packages)}")

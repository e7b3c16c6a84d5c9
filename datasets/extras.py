"""Libraries that only some users need."""

from importlib.util import find_spec

from metaloom.datasets.errors import InputError


def require_extra(extra: str, *modules: str) -> None:
    """Imports nothing, so it is quick enough for checking a config."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(
            f'this needs {" and ".join(missing)}. In your clone of metaloom, run: pip install ".[{extra}]"'
        )

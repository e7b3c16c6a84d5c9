"""`metaloom recipes`: the shipped yamls, for those who installed metaloom without its repository."""

from importlib.resources import as_file, files
from pathlib import Path


def copy_recipes(folder: Path) -> list[str]:
    """Leaves alone any file that is there already. Returns what to tell the user."""
    lines = []
    with as_file(files("metaloom") / "yaml") as shipped:
        for recipe in sorted(set(shipped.rglob("*.yaml")) - set(shipped.glob("demo/*"))):
            copy = folder / recipe.relative_to(shipped)
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(recipe.read_bytes())
            lines.append(
                f"{copy}{'' if copy.read_bytes() == recipe.read_bytes() else ' differs, and was kept'}"
            )
    return lines

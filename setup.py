"""Packages the top-level folders as `metaloom.*`, through the links in src/metaloom."""

from pathlib import Path

from setuptools import find_namespace_packages, setup

LINKED_FOLDERS = ("datasets", "engine", "models", "tools", "yaml")

# Without symlink support git checks a link out as a text file, and the wheel would be empty.
broken = [name for name in LINKED_FOLDERS if not Path("src/metaloom", name).is_dir()]
if broken:
    raise SystemExit(
        f"src/metaloom/{broken[0]} should be a symbolic link to ../../{broken[0]}. "
        "Clone again with `git clone -c core.symlinks=true`."
    )

setup(
    package_dir={"": "src"},
    packages=find_namespace_packages("src", include=["metaloom*"], exclude=["*.__pycache__"]),
    package_data={"metaloom": ["py.typed"], "": ["*.yaml", "*.html"]},
)

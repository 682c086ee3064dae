"""What pyproject.toml cannot say: the three top-level folders that install inside the package."""

from setuptools import find_packages, setup

# A top-level `proto` would collide with proto-plus, so only `engine_core` is installed.
MOUNTED = ("client", "frontend", "proto")

setup(
    packages=find_packages(include=["engine_core", "engine_core.*"]),
    package_dir={"engine_core": "engine_core"} | {f"engine_core.{name}": name for name in MOUNTED},
    package_data={"engine_core": ["py.typed"]},
)

"""Check that constraints.txt installs from wheels on every supported Python and platform.

Run it with the Python of .venv, after `pip install uv`. It reads the packages' metadata only.
"""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
PLATFORMS = [
    "x86_64-manylinux_2_28",
    "aarch64-manylinux_2_28",
    "aarch64-apple-darwin",
    "x86_64-pc-windows-msvc",
]
MIN_MACOS_VERSION = "14.0"
UNPINNED_PREFIXES = ("cuda-", "nvidia-", "triton")
"""These differ between torch's CUDA builds, so they have no pins."""


def list_supported_pythons() -> list[str]:
    """List the Python versions that `requires-python` allows.

    Returns:
        Versions such as "3.11.0", in increasing order.
    """
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    versions = [f"3.{minor}.{patch}" for minor in range(20) for patch in range(20)]
    return list(SpecifierSet(project["requires-python"]).filter(versions))


def _read_pins() -> set[str]:
    return set((ROOT / "constraints.txt").read_text("utf-8").splitlines())


def check_python_ranges() -> list[str]:
    """Check each installed pin's `Requires-Python`, whose `<` and `!=` pip obeys and uv ignores.

    Returns:
        A message for each pin that excludes a supported Python.
    """
    problems = []
    pinned, pythons = _read_pins(), list_supported_pythons()
    for package in distributions():
        pin = f"{canonicalize_name(package.name)}=={package.version}"
        allowed = SpecifierSet(str(package.metadata.json.get("requires_python", "")))
        excluded = [python for python in pythons if python not in allowed]
        if pin in pinned and excluded:
            problems.append(f"{pin} excludes Python {excluded[0]}.")
    return problems


def _check_resolution(python: str, platform: str) -> list[str]:
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--extra", "dev"]
    command += ["--constraint", "constraints.txt", "--only-binary", ":all:"]
    command += ["--python-version", python, "--python-platform", platform]
    command += ["--no-header", "--no-annotate"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": MIN_MACOS_VERSION}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if result.returncode:
        return [result.stderr]
    unpinned = sorted(set(result.stdout.splitlines()) - _read_pins())
    return [f"{pin} is not pinned." for pin in unpinned if not pin.startswith(UNPINNED_PREFIXES)]


def main() -> int:
    """Print the result for each Python and platform.

    Returns:
        The exit status: 1 if there is any problem, and otherwise 0.
    """
    problems = check_python_ranges()
    first_releases = [python for python in list_supported_pythons() if python.endswith(".0")]
    for python in first_releases:
        for platform in PLATFORMS:
            new_problems = _check_resolution(python, platform)
            print(f"Python {python} on {platform}: {'FAILS' if new_problems else 'ok'}")
            problems += new_problems
    print(*dict.fromkeys(problems), sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())

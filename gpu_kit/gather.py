"""Gather the wheels for a GPU machine that has no network: `python gpu_kit/gather.py FOLDER`, or `make gpu-kit`."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
MOST_BYTES = 35 * 10**6
_PLATFORMS = ("manylinux2014_x86_64", "manylinux_2_24_x86_64", "manylinux_2_28_x86_64")
_KEPT_LIBRARIES = ("libbitsandbytes_cpu.so", "libbitsandbytes_cuda130.so")


def pip(*words: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *words], check=True)


def as_tested(name: str) -> str:
    """Return the requirement for the version that the tests ran with, or for the newest if they run without it."""
    try:
        return f"{name}=={metadata.version(name).partition('+')[0]}"
    except metadata.PackageNotFoundError:
        return name


def gather(wheels: Path) -> None:
    lines = (HERE / "wheels.txt").read_text().splitlines()
    wanted = [as_tested(line) for line in lines if line and not line.startswith("#")]
    target = ["--only-binary=:all:", "--python-version=3.12", *(f"--platform={name}" for name in _PLATFORMS)]
    pip("download", "--no-deps", *target, "--dest", wheels, *wanted)
    pip("wheel", "--no-deps", "--wheel-dir", wheels, as_tested("deepspeed"), HERE.parent)


def drop_unused_libraries(wheel: Path) -> None:
    """Rewrite a wheel without the compiled libraries that the run does not load.

    bitsandbytes has one for each version of CUDA, 43 MB in all. torchao needs none of its own to emulate MXFP8.
    """

    def is_kept(name: str) -> bool:
        return not name.endswith(".so") or name.endswith(_KEPT_LIBRARIES)

    with zipfile.ZipFile(wheel) as whole:
        members = {name: whole.read(name) for name in whole.namelist() if is_kept(name)}
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as trimmed:
        for name, content in members.items():
            if name.endswith(".dist-info/RECORD"):  # the wheel's list of its own files
                lines = content.decode().splitlines(keepends=True)
                content = "".join(line for line in lines if is_kept(line.partition(",")[0])).encode()
            trimmed.writestr(name, content)


def main(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()) and not (folder / "wheels").is_dir():
        raise SystemExit(f"{folder} holds something other than a kit: choose another folder.")
    with tempfile.TemporaryDirectory() as scratch:
        wheels = Path(scratch, "wheels")
        gather(wheels)
        for name in ("bitsandbytes", "torchao"):
            drop_unused_libraries(next(wheels.glob(f"{name}-*.whl")))
        size = sum(wheel.stat().st_size for wheel in wheels.iterdir())
        if size > MOST_BYTES:
            raise SystemExit(f"The wheels have {size / 1e6:.1f} MB, and a kit may have {MOST_BYTES / 1e6:.0f} MB.")
        for old in ("wheels", "site"):
            shutil.rmtree(folder / old, ignore_errors=True)
        shutil.copytree(wheels, folder / "wheels")
    shutil.copy(HERE / "run.sh", folder)
    print(f"The kit has {size / 1e6:.1f} MB. Copy {folder} to the GPU machine, and run its run.sh there.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

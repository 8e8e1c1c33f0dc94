"""What each release stored. `record.py` made the archives, and they are never made again."""

import zipfile
from pathlib import Path

HERE = Path(__file__).parent


def read(archive):
    """Each file's bytes, by its name. `archive` is such as "0.1.0/notebooks"."""
    with zipfile.ZipFile(HERE / f"{archive}.zip") as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def unpack(archive, folder):
    with zipfile.ZipFile(HERE / f"{archive}.zip") as opened:
        opened.extractall(folder)
    return folder

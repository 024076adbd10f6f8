"""Tell a missing file from one that cannot be reached."""

from pathlib import Path


def exists(path: Path) -> bool:
    """Unlike `Path.exists`, it lets through errors such as a refused permission."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True

"""Write each stage to a numbered file."""

from pathlib import Path

from stepwell.errors import InputError


def dump(folder: Path, number: int, name: str, text: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}-{name}").write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"option 'dump_dir': cannot write to {folder}: {error.strerror}") from None

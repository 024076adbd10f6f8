"""Write files whole or not at all, and never over an input."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import InvalidArgument
from .paths import exists
from .sources import weight_files


def refuse_inputs(destinations: Sequence[Path], model: Path, inputs: Sequence[Path] = ()) -> None:
    existing = [path for path in destinations if exists(path)]
    protected = [model, *(model.parent / file for file in weight_files(model)), *inputs] if existing else []
    for path in existing:
        # An input may be a literal value that is too long for a file's name, so its errors are ignored.
        if any(os.path.exists(other) and path.samefile(other) for other in protected):  # noqa: PTH110
            raise InvalidArgument(f"{str(path)!r} is an input, so it cannot be written to: choose another name")


@contextlib.contextmanager
def staged(destinations: Sequence[Path], model: Path, inputs: Sequence[Path] = ()) -> Iterator[list[Path]]:
    """Yield a draft path for each destination. If the block succeeds, the drafts and any files beside them move in."""

    def check(paths: Sequence[Path]) -> None:
        refuse_inputs(paths, model, inputs)
        if irregular := [path for path in paths if exists(path) and not path.is_file()]:
            raise InvalidArgument(f"cannot write {str(irregular[0])!r}: it is not a regular file")

    check(destinations)
    if len({path.resolve() for path in destinations}) < len(destinations):
        raise InvalidArgument("two outputs would go to the same file")
    with contextlib.ExitStack() as stack:
        drafts = []
        for path in destinations:
            try:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=".sardonyx-", dir=path.parent))
            except OSError as error:
                raise InvalidArgument(f"cannot write {str(path)!r}: {error.strerror}") from error
            drafts.append(Path(folder) / path.name)
        yield drafts
        moves = [
            (file, path.with_name(file.name))
            for draft, path in zip(drafts, destinations, strict=True)
            for file in sorted(draft.parent.iterdir(), key=lambda file: file == draft)  # Weights move first.
        ]
        check([path for _, path in moves if path not in destinations])
        for file, path in moves:
            file.replace(path)

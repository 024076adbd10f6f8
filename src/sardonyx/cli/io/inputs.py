"""A feed from the command line: files, literal values and random ones."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import click
import numpy as np

from ...api.session import InferenceSession, NodeArg
from ...errors import Error, InvalidArgument, NoSuchFile
from ...symbolic.dtypes import I8, STRING, U8, integer_range, is_float
from ..display import remark, shape_text
from . import formats, images
from .paths import exists

type Feed = dict[str, Any]
type _Callback = Callable[[click.Context, click.Parameter, Any], Any]


def split_name(text: str, names: Iterable[str]) -> tuple[str | None, str]:
    """Split `[NAME=]REST`. Both parts may hold an equals sign, so only the model's names count."""
    name = max((name for name in names if text.startswith(f"{name}=")), key=len, default=None)
    return name, text if name is None else text[len(name) + 1 :]


@dataclass(frozen=True)
class Inputs:
    given: Sequence[str] = ()
    random: bool = False
    seed: int | None = 0
    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    pixels: images.Pixels = field(default_factory=images.Pixels)

    def files(self) -> list[Path]:
        """Returns every path that an argument could mean, before the model's names are known."""
        return [Path(text.split("=", n)[-1]) for text in self.given for n in range(text.count("=") + 1)]

    def feed(self, session: InferenceSession) -> Feed:
        required = self.sized(session.get_inputs())
        ports = {port.name: port for port in (*required, *session.get_overridable_initializers())}
        feed: Feed = {}
        for text in self.given:
            for name, value in self._read(text, ports, required).items():
                if name in feed:
                    raise InvalidArgument(f"the input {name!r} is given twice: name each file, as in -i NAME=FILE")
                feed[name] = value
        missing = [port for port in required if port.name not in feed and not port.type.startswith("optional(")]
        if missing and self.given and not self.random:
            names = [port.name for port in missing]
            raise InvalidArgument(f"the inputs {names} are missing: pass -i NAME=FILE, or --random to make them up")
        made_up = generated_inputs(missing, self.seed, _free_sizes(required, feed))
        if made_up:
            remark("Made-up inputs: " + ", ".join(f"{name} {shape_text(x.shape)}" for name, x in made_up.items()))
        return feed | made_up

    def sized(self, ports: Sequence[NodeArg]) -> list[NodeArg]:
        """Returns the ports with the sizes that `--dim` and `--shape` give."""
        free = sorted({size for port in ports for size in port.shape if isinstance(size, str)})
        for name in self.dims.keys() - free:
            raise InvalidArgument(f"no input has the free dimension {name!r}: there are {free}")
        for name in self.shapes.keys() - {port.name for port in ports}:
            raise _no_input(name, ports)

        def shape(port: NodeArg) -> list[int | str | None]:
            declared = [self.dims.get(size, size) if isinstance(size, str) else size for size in port.shape]
            return list(self.shapes.get(port.name, declared))

        return [NodeArg(port.name, port.type, shape(port)) for port in ports]

    def _read(self, text: str, ports: Mapping[str, NodeArg], required: Sequence[NodeArg]) -> Feed:
        name, source = split_name(text, ports)
        path = Path(source)
        suffix = path.suffix.lower()

        def target() -> NodeArg:
            if name is None and len(required) != 1:
                raise InvalidArgument(f"say which input it is, as in -i NAME=FILE: there are {_names(required)}")
            return required[0] if name is None else ports[name]

        is_file = suffix in (*formats.SUFFIXES, *images.SUFFIXES)
        if name is None and "=" in text and not (is_file and exists(path)):
            raise _no_input(text.partition("=")[0], required)
        if is_file and not exists(path):
            raise NoSuchFile(f"there is no file {source!r}")
        if not is_file and (name is None or suffix[1:].isalpha()):
            raise formats.unknown_format(source)
        if suffix == ".pb":
            stored, value = formats.read_protobuf(path, target().type if name or len(required) == 1 else "")
            name = stored if name is None and stored in ports else name
        try:
            if suffix in images.SUFFIXES:
                value = images.read_image(path, target().shape, _tensor_type(target()), self.pixels)
            elif suffix in (".npy", ".npz"):
                value = formats.read_numpy(path)
            elif suffix != ".pb":
                value = formats.read_json(path.read_bytes() if is_file else source)
            if isinstance(value, dict) and not (name and ports[name].type.startswith("map(")):
                values = _by_port(value, name, ports, required)
            else:
                values = {target().name: value}
            return {key: _fitted(item, ports[key]) for key, item in values.items()}
        except Error as error:
            raise error.at(f"cannot use {source!r}") from error


def _names(ports: Iterable[NodeArg]) -> list[str]:
    return [port.name for port in ports]


def _no_input(name: str, ports: Iterable[NodeArg]) -> InvalidArgument:
    return InvalidArgument(f"the model has no input {name!r}: its inputs are {_names(ports)}")


def _by_port(bundle: Feed, name: str | None, ports: Mapping[str, NodeArg], required: Sequence[NodeArg]) -> Feed:
    """Assign the named values of one file to ports."""
    if name is not None:
        if name not in bundle and len(bundle) != 1:
            raise InvalidArgument(f"it holds {list(bundle)}, but no {name!r}")
        return {name: bundle[name] if name in bundle else next(iter(bundle.values()))}
    if bundle.keys() <= ports.keys():
        return bundle
    if len(bundle) == len(required) == 1 or list(bundle) == [f"arr_{n}" for n in range(len(required))]:
        return dict(zip(_names(required), bundle.values(), strict=True))
    raise _no_input(next(key for key in bundle if key not in ports), required)


def _tensor_type(port: NodeArg) -> np.dtype:
    dtype = formats.element_type(port.type) if port.type.startswith("tensor(") else None
    if dtype is None:
        raise InvalidArgument(f"the input {port.name!r} is not a tensor of a known type: give it as JSON or .pb")
    return dtype


def _fitted(value: Any, port: NodeArg) -> Any:
    """Convert a value to the port's element type, and add a batch axis if only that is missing."""
    dtype = formats.element_type(port.type)
    try:
        if port.type.startswith("map(int64") and isinstance(value, dict):
            if not all(str(key).removeprefix("-").isdecimal() for key in value):
                raise InvalidArgument("its keys must be integers")
            return {int(key): item for key, item in value.items()}
        if dtype is None or "map(" in port.type or (value is None and port.type.startswith("optional(")):
            return value
        if "seq(" in port.type:
            return [formats.converted(item, dtype) for item in value] if isinstance(value, list) else value
        array = formats.converted(value, dtype)
    except Error as error:
        raise error.at(f"the input {port.name!r}") from error
    lacks_batch = array.ndim == len(port.shape) - 1 and (port.shape[0] == 1 or not isinstance(port.shape[0], int))
    return array[None] if lacks_batch else array


def _free_sizes(ports: Sequence[NodeArg], feed: Feed) -> dict[str, int]:
    """Returns the sizes that the given inputs imply for the named dimensions."""
    pairs = (pair for p in ports for pair in zip(p.shape, getattr(feed.get(p.name), "shape", ()), strict=False))
    return {name: size for name, size in pairs if isinstance(name, str)}


def concrete_shape(shape: images.Shape, sizes: Mapping[str, int]) -> list[int]:
    return [size if isinstance(size, int) else sizes.get(size or "", 1) for size in shape]


def generated_inputs(ports: Sequence[NodeArg], seed: int | None, sizes: Mapping[str, int] | None = None) -> Feed:
    """Free sizes are 1. Floats and bytes are random, masks are ones, and the rest zeros, which are valid as indices."""
    rng, feed = np.random.default_rng(seed), {}
    for port in ports:
        dtype, shape = _tensor_type(port), concrete_shape(port.shape, sizes or {})
        filler: Any = "" if dtype == STRING else int("mask" in port.name.lower())
        if is_float(dtype):
            filler = rng.random(shape)
        elif dtype in (I8, U8) and not filler:
            filler = rng.integers(*integer_range(dtype), shape, endpoint=True)
        feed[port.name] = np.full(shape, filler, dtype)
    return feed


def _parsing(parse: Callable[[Any], Any], form: str) -> _Callback:
    def callback(_context: click.Context, _parameter: click.Parameter, given: Any) -> Any:
        try:
            return None if given is None else parse(given)
        except (ValueError, ZeroDivisionError) as error:
            raise click.BadParameter(f"it takes {form}") from error

    return callback


def _size(text: str) -> int:
    if not 0 <= (size := int(text)) < 2**31:
        raise ValueError(text)
    return size


def _number(text: str) -> float:
    above, _, below = text.partition("/")
    if not math.isfinite(number := float(above) / float(below or 1)):
        raise ValueError(text)
    return number


def _scale(text: str) -> float:
    if not (number := _number(text)):
        raise ValueError(text)
    return number


def named_sizes(separator: str) -> _Callback:
    def parse(texts: Sequence[str]) -> dict[str, int]:
        return {name: _size(size) for name, size in (text.rsplit(separator, 1) for text in texts)}

    return _parsing(parse, f"NAME{separator}SIZE")


def _shapes(texts: Sequence[str]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(map(_size, sizes.split(","))) for name, sizes in (text.rsplit("=", 1) for text in texts)}


_numbers = _parsing(lambda text: tuple(map(_number, text.split(","))), "a number, or one for each channel with commas")
_repeated = functools.partial(click.option, multiple=True)


def input_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that describe a feed, gathered into its parameter `inputs`."""

    @_repeated(
        "-i",
        "--input",
        "given",
        metavar="[NAME=]FILE",
        help="A .npy, .npz, .pb, .json or image file, or JSON itself after NAME=. Without any, inputs are made up.",
    )
    @click.option("--random", is_flag=True, help="Make up the inputs that are not given.")
    @click.option("--seed", type=click.IntRange(min=0), default=0, help="Seed for made-up inputs.")
    @_repeated(
        "--dim", "dims", metavar="NAME=SIZE", callback=named_sizes("="), help="Size of a free dimension.  [default: 1]"
    )
    @_repeated(
        "--shape",
        "shapes",
        metavar="INPUT=N,N,...",
        callback=_parsing(_shapes, "INPUT=N,N,..."),
        help="Shape of a made-up input or an image.",
    )
    @click.option(
        "--layout",
        type=click.Choice(images.LAYOUTS, case_sensitive=False),
        help="Axes of an image, where the model's shape does not tell.",
    )
    @click.option(
        "--scale",
        metavar="X",
        callback=_parsing(_scale, "a number other than 0, such as 1/255"),
        help="Multiply pixels (0 to 255) by this.  [default: 1/255 for floats, else 1]",
    )
    @click.option("--mean", default="0", metavar="X[,X,X]", callback=_numbers, help="Then subtract this.")
    @click.option("--std", default="1", metavar="X[,X,X]", callback=_numbers, help="Then divide by this.")
    @click.option("--bgr", is_flag=True, help="The model's channels are blue, green, red.")
    @functools.wraps(command)
    def gathered(**flags: Any) -> None:
        def take(kind: Any) -> dict[str, Any]:
            return {part.name: flags.pop(part.name) for part in fields(kind) if part.name in flags}

        command(inputs=Inputs(**take(Inputs), pixels=images.Pixels(**take(images.Pixels))), **flags)

    return gathered

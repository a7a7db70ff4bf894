"""Why a .bin does not fit its .ini."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from crossckpt.core.errors import CrossckptError, Mismatch, MismatchError, UnreadableError, UnsupportedError
from crossckpt.core.files import Buffer
from crossckpt.formats.nntrainer import binary
from crossckpt.formats.nntrainer.binary import FLOAT_BYTES, FULL_ADAM, MARKERS, Dialect, FileMap
from crossckpt.formats.nntrainer.blueprint import Blueprint, blueprint_of
from crossckpt.formats.nntrainer.decode_training import optimizer_type
from crossckpt.formats.nntrainer.ini import Ini

# Each guess reads the whole .ini again, so only the last layers are tried.
_LAYERS_TO_GUESS_AT = 24
_WIDTH_KEYS = {"fully_connected": "unit", "conv2d": "filters", "conv1d": "filters"}


def misfit_error(path: Path, content: Buffer, ini: Ini, blueprint: Blueprint) -> CrossckptError:
    """A file that is plainly cut short is damaged. Where the .ini may as well be at fault, the two are a mismatch."""
    maps = list(binary.possible_maps(ini, blueprint.stored))
    marked = next((each for each in maps if each.dialect.moments and each.has_marker(content)), None)
    expected = marked or binary.file_map(
        ini, blueprint.stored, FULL_ADAM if optimizer_type(ini) == "adam" else Dialect()
    )
    found = len(content)
    account = f"{path}: expected {_sum_of(expected)} for {ini.title}, found {found} bytes. {_ending(expected, found)}"
    if _is_interleaved(content, blueprint):
        return UnsupportedError(
            f"{account} Its size is that of the layout of 2020, before release 0.3, with a marker of 12 bytes and the "
            "moments after each layer. Save the model again with nntrainer 0.3 or later."
        )
    # Sizes can agree by chance, so a second explanation is given too.
    cause = ". ".join(itertools.islice(dict.fromkeys(_causes(content, ini, blueprint, expected)), 2))
    if not cause and found < expected.size and (marked or found % FLOAT_BYTES or not found):
        return UnreadableError(f"{account} It is cut short. Copy it again, or use an earlier save.")
    cause = cause or (
        "It is cut short, or it was saved with another .ini" if found < expected.size else "It has another .ini"
    )
    return MismatchError(
        f"{account} {cause}. Pass the .ini that it was saved with as --arch.",
        [Mismatch("size", path.name, expected.size, found)],
    )


def other_optimizer_error(path: Path, found: FileMap, ini: Ini, blueprint: Blueprint) -> MismatchError:
    expected = binary.file_map(ini, blueprint.stored, Dialect(clipped=found.dialect.clipped))
    return MismatchError(
        f"{path}: expected {_sum_of(expected)} for {ini.title}, found {_sum_of(found)}. It was saved with another "
        f"optimizer: adam, where the .ini says {optimizer_type(ini)}. Correct the .ini, or pass --optimizer adam.",
        [Mismatch("size", path.name, expected.size, found.size)],
    )


def _sum_of(layout: FileMap) -> str:
    marker, counters = len(MARKERS[layout.dialect.marker]), binary.COUNTER_BYTES * layout.dialect.counters
    moments = layout.size - layout.weights_end - marker - counters
    parts = {"weights": layout.weights_end, "marker": marker, "Adam's moments": moments, "counters": counters}
    return f"{layout.size} bytes ({', '.join(f'{size} of {what}' for what, size in parts.items() if size)})"


def _ending(expected: FileMap, size: int) -> str:
    if size > expected.size:
        return f"That is {size - expected.size} too many."
    for piece in [*expected.weights, *expected.moments]:
        if piece.offset <= size < piece.end:
            what = f"the {piece.slot.replace('_', ' ')} of " if piece.slot else ""
            return f"The file ends in {what}{piece.stored.name} (bytes {piece.offset} to {piece.end})."
    in_counters = size >= expected.size - binary.COUNTER_BYTES
    return f"The file ends in {'the counters' if in_counters else 'the marker after the weights'}."


def _causes(content: Buffer, ini: Ini, blueprint: Blueprint, expected: FileMap) -> Iterator[str]:
    """Explanations that account for every byte, then those that account for some."""
    half, marker = expected.weights_end // 2, binary.marker_offset(content)
    moments = 2 * FLOAT_BYTES * sum(each.layout.size for each in blueprint.stored if each.is_trained)
    is_marked = content[half : half + 4] == b"adam"
    if marker != expected.weights_end:
        if len(content) - half in ((4, 12, 12 + moments) if is_marked else (0, 8)):
            yield (
                "Its size fits weights in half precision, for which [Model] needs model_tensor_type = FP16-FP16, "
                "unless it was cut at exactly that byte"
            )
        yield from _other_width(content, ini, blueprint)
    yield from _other_settings(content, ini, blueprint)
    if marker not in (None, expected.weights_end) and not (expected.dialect.is_adam and expected.has_marker(content)):
        yield f"Its marker says that it has {marker} bytes of weights, so it is of another network"
    elif marker is None and len(content) in (expected.weights_end + moments, expected.weights_end + moments + 8):
        yield "It has room for Adam's moments but no marker, so another optimizer or program wrote it"


def _other_width(content: Buffer, ini: Ini, blueprint: Blueprint) -> Iterator[str]:
    last = blueprint.stored[-1].section if blueprint.stored else None
    if last is None or (key := _WIDTH_KEYS.get(last.type)) is None:
        return
    width = last.integer(key)
    for layout in binary.possible_maps(ini, blueprint.stored):
        pieces = [piece for piece in [*layout.weights, *layout.moments] if piece.stored.section is last]
        per_unit = sum(piece.end - piece.offset for piece in pieces) // width
        more, rest = divmod(len(content) - layout.size, per_unit or 1)
        if more and not rest and width + more > 0 and (fit := _fit_with(content, ini, last.name, key, width + more)):
            what = "its weights only, if it is not cut short" if fit.dialect == binary.WEIGHTS_ONLY else "it"
            yield f"A last layer of another width fits {what}: [{last.name}] with {key} = {width + more}, not {width}"


def _other_settings(content: Buffer, ini: Ini, blueprint: Blueprint) -> Iterator[str]:
    sections = list({each.section.name: each.section for each in blueprint.stored}.values())
    recurrent = [section.name for section in sections if section.type in ("lstm", "gru", "rnn")]

    def one_bias(changed: Ini) -> None:
        for section in changed.layers:
            section.values |= {"integrate_bias": "true"} if section.name in recurrent else {}

    if recurrent and _fit_after(content, ini, one_bias):
        yield "It fits recurrent layers with one bias: `integrate_bias = true`, or release 0.3 (--from nntrainer@0.3)"
    for section in sections[-_LAYERS_TO_GUESS_AT:]:
        for key, default in [("trainable", True), ("disable_bias", False)]:
            other = str(not section.flag(key, default)).lower()
            fit = _fit_with(content, ini, section.name, key, other)
            if fit and fit.dialect.counters:
                yield f"It fits [{section.name}] with {key} = {other}"


def _fit_with(content: Buffer, ini: Ini, name: str, key: str, value: object) -> FileMap | None:
    def change(changed: Ini) -> None:
        next(section for section in changed.layers if section.name == name).values[key] = str(value)

    return _fit_after(content, ini, change)


def _fit_after(content: Buffer, ini: Ini, change: Callable[[Ini], None]) -> FileMap | None:
    changed = ini.copy()
    change(changed)
    try:
        return binary.fitting_map(changed, blueprint_of(changed).stored, content)
    except CrossckptError:
        return None


def _is_interleaved(content: Buffer, blueprint: Blueprint) -> bool:
    sizes: dict[str, int] = {}
    for each in blueprint.stored:
        sizes[each.section.name] = sizes.get(each.section.name, 0) + FLOAT_BYTES * each.layout.size
    marker, first = MARKERS["sized_adam"], next(iter(sizes.values()), 0)
    size = sum(3 * each + len(marker) for each in sizes.values()) + binary.COUNTER_BYTES
    return len(content) == size and content[first : first + len(marker)] == marker

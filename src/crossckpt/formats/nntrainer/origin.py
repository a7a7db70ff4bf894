"""What a checkpoint remembers of its nntrainer source, so that it can be written back as it was."""

import msgspec

from crossckpt.core.checkpoint import Origin
from crossckpt.core.description import to_plain
from crossckpt.core.errors import UnreadableError
from crossckpt.core.record import Record
from crossckpt.formats.nntrainer import ini as ini_files
from crossckpt.formats.nntrainer.binary import Dialect
from crossckpt.formats.nntrainer.ini import Ini

_FORMAT = "nntrainer"


class _Settings(Record, frozen=True):
    """`ini` is the text, with backbones spliced in and without the user's comments."""

    ini: str
    dialect: Dialect


def origin_of(ini: Ini, dialect: Dialect) -> Origin:
    settings = msgspec.convert(to_plain(_Settings(ini_files.render(ini), dialect)), dict)
    return Origin(_FORMAT, settings, has_module_names=ini.model.note.module_names)


def recall(origin: Origin) -> tuple[Ini, Dialect] | None:
    if origin.format != _FORMAT or not origin.settings:
        return None
    try:
        settings = msgspec.convert(origin.settings, _Settings)
    except msgspec.ValidationError as error:
        raise UnreadableError(
            f"The source's nntrainer settings are not as crossckpt stores them ({error}). Convert the .bin again."
        ) from None
    return ini_files.parse(settings.ini, "the source's .ini"), settings.dialect

"""The base of everything that is stored as plain data."""

from typing import Annotated

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0)]
Size = Annotated[int, msgspec.Meta(ge=1)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An immutable value that msgspec validates, serializes and describes in the JSON Schema.

    NOTE: Field names and tags are the stored format. A new field needs a default that means what older files meant.
    An unknown field is refused, since ignoring a setting from a later release would change the numbers silently.
    """

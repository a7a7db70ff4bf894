"""Tells which release wrote a configuration, since nothing in a zip names it."""

import re

from crossckpt.formats.dl4j.conf import Conf

OLDEST_SUPPORTED = "1.0.0-beta4"

# Newest first: what each release was the first to write.
_SIGNS = {
    rb'"legacyBatchScaledL2"': "1.0.0-beta3",
    rb'"@class"\s*:\s*"org\.deeplearning4j\.nn\.conf\.layers\.': "1.0.0-beta or beta2",
    rb'"idropout"': "1.0.0-alpha",
    rb'"iupdater"': "0.9",
    rb'"activationFn"': "0.7.2 or 0.8",
}


def older_release(root: Conf, text: bytes) -> str | None:
    """The release, if it is before beta4. Those use other keys, and take the parts of a step in another order."""
    if root.has("dataType"):
        return None
    return next((release for sign, release in _SIGNS.items() if re.search(sign, text)), "0.7.1 or older")

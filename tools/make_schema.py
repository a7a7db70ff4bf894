"""Regenerate the published JSON Schema of the bundle's manifest from the records that define it."""

from pathlib import Path

from crossckpt.formats.bundle import manifest

if __name__ == "__main__":
    Path(manifest.__file__).with_name("manifest.schema.json").write_bytes(manifest.schema())

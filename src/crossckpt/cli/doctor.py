"""crossckpt doctor."""

import dataclasses

import click

from crossckpt.cli import render
from crossckpt.core.errors import MachineError


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(as_json: bool) -> int:
    """Report versions, onnxruntime's wheels and providers, and where training can run.

    Exits 5 if wheels conflict or even the CPU cannot train. A missing GPU is only reported.
    """
    from crossckpt.engine.diagnosis import diagnose

    found = diagnose()
    is_sound = not (found.conflict or found.obstacles["cpu"])
    if as_json:
        render.json_object({"ok": is_sound, **dataclasses.asdict(found)})
    else:
        rows = [
            *([name, version or "missing"] for name, version in found.versions.items()),
            ["onnxruntime wheels", ", ".join(f"{name} {version}" for name, version in found.wheels.items()) or "none"],
            *([["conflict", found.conflict]] if found.conflict else []),
            ["providers built in", ", ".join(found.providers) or "none"],
            *([f"--device {device}", line] for device, own in found.obstacles.items() for line in own or ["ready"]),
        ]
        render.table(rows[0], rows[1:])
    return 0 if is_sound else MachineError.exit_code

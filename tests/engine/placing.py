"""Run beside the stand-in libraries: takes each run's steps on "CUDA", and reports where its operators ran."""

import json
import sys
import tempfile
from pathlib import Path

from crossckpt.engine import ort_engine, runtime
from tests.engine import runs


def main():
    sessions, make_session = [], runtime._session

    def profiled(model, hardware, options):
        options.enable_profiling, options.profile_file_prefix = hardware.is_remote, f"{folder}/{len(sessions)}"
        session = make_session(model, hardware, options)
        sessions.extend([session] * hardware.is_remote)
        return session

    every = runs.of_the_vocabulary() | runs.exported()
    runtime._session = profiled
    ort_engine.OrtEngine._require_the_cpus_result = lambda *_: None
    report = {}
    for name, run in every.items():
        print(name, file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            run.on("cuda", steps=2)
            events = [each for session in sessions for each in json.loads(Path(session.end_profiling()).read_text())]
        sessions.clear()
        report[name] = {}
        for details in (each["args"] for each in events if "provider" in each.get("args", {})):
            types = sorted({kind for each in details["input_type_shape"] for kind in each})
            report[name].setdefault(details["provider"], set()).add(f"{details['op_name']}({', '.join(types)})")
    print(json.dumps(report, default=sorted))


if __name__ == "__main__":
    main()

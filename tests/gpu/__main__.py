"""``make test-gpu``: the fire drill on real NCCL, with this Python's torch and this host's GPUs.

The status is 0 if every job got its right answer, 1 if one did not, and 2 if nothing was tested.
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

_ASK_TORCH = """
import json, torch
gpus = [torch.cuda.get_device_properties(n).name for n in range(torch.cuda.device_count())]
print(json.dumps({"torch": str(torch.__version__), "gpus": gpus}))
"""
_NEEDED = "aiohttp", "jinja2", "msgspec", "prometheus_client", "psutil", "typer"


def stop(reason):
    print(f"Nothing was tested: {reason}.", file=sys.stderr)
    sys.exit(2)


def look_at_the_stack(standin):
    env = dict(os.environ)
    if standin:
        env |= {"STANDIN_TORCH": standin, "MASTER_PORT": "0"}
    folder = Path(__file__).parents[1] / "standin" if standin else None
    asked = subprocess.run(
        [sys.executable, "-c", _ASK_TORCH], cwd=folder, env=env, capture_output=True, text=True
    )
    if asked.returncode:
        error = (asked.stderr.strip() or f"status {asked.returncode}").splitlines()[-1]
        stop(
            f"{sys.executable} cannot ask torch for a GPU ({error}). "
            "Name the Python of your jobs: make test-gpu PYTHON=/path/to/python"
        )
    stack = json.loads(asked.stdout.splitlines()[-1])
    if not stack["gpus"]:
        stop(f"torch {stack['torch']} in {sys.executable} sees no GPU")
    return stack


def main():
    parser = argparse.ArgumentParser(prog="make test-gpu ARGS=", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the jobs whose names have one of these words")
    parser.add_argument("--all", action="store_true", help="choose from all jobs, not from twelve")
    parser.add_argument("--at-once", type=int, default=1, metavar="N", help="jobs side by side")
    parser.add_argument("--minutes", type=float, help="stop after this long: 9.5, or 60 with --all")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-drill.tar.gz"))
    parser.add_argument("--standin", metavar="VERSION", help="use the model of NCCL, and no GPU")
    args = parser.parse_args()
    stack = look_at_the_stack(args.standin)
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        stop(f"{', '.join(missing)} not found. Run: {sys.executable} -m pip install . psutil")

    from tests.gpu import drill
    from tests.gpu.cases import short_drill, whole_drill

    every = [
        dataclasses.replace(case, standin=args.standin, on_gpu=not args.standin)
        for case in (whole_drill if args.all else short_drill)(stack)
    ]
    cases = [c for c in every if not args.only or any(word in str(c) for word in args.only)]
    if not cases:
        stop(f"no job matches. There are: {'; '.join(map(str, every))}")
    seconds = 60 * (args.minutes or (60 if args.all else 9.5))
    sys.exit(not drill.run_all(cases, stack, args.out, at_once=args.at_once, seconds=seconds))


if __name__ == "__main__":
    main()

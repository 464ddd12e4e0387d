"""Train with real libraries, plainly and at both levels, and compare weights, findings and cost."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).with_name("programs")
PROGRAMS = {path.stem: path for path in sorted(FOLDER.glob("*.py")) if path.stem != "common"}
LEVELS = ("watch", "full")
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "PYTHONHASHSEED": "0"}


def run(name: str, level: str | None) -> dict[str, Any]:
    launcher = (
        ["-m", "torchsan", "run", "--level", level, "--report", "report.json"] if level else []
    )
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, str(PROGRAMS[name])]
        done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
        report = Path(folder, "report.json")
        found = json.loads(report.read_text()) if report.exists() else {}
    if done.returncode or "bug in torchsan" in done.stderr:
        return {**found, "failure": done.stderr[-2000:]}
    return {**found, **json.loads(done.stdout.splitlines()[-1])}


def judge(name: str, levels: list[str]) -> tuple[dict[str, float], bool]:
    """Prints the program's row and its findings. Gives its costs, and whether all is well."""
    plain, costs, lines, is_well = run(name, None), {}, [], True
    if "failure" in plain:
        print(f"{name}: it fails without torchsan:\n{plain['failure']}", flush=True)
        return costs, False
    for level in levels:
        checked = run(name, level)
        if "failure" in checked or checked["weights"] != plain["weights"]:
            is_well = False
            lines.append(f"  {level}: {checked.get('failure', 'the weights differ')}")
        else:
            costs[level] = checked["seconds"] / plain["seconds"]
        for finding in checked.get("findings", ()):
            is_well &= finding["severity"] == "note"
            place = finding["location"] or {"file": "?", "line": 0}
            where = f"{Path(place['file']).name}:{place['line']}"
            lines.append(
                f"  {level}: {finding['severity']}[{finding['code']}] {where}: {finding['message']}"
            )
    row = "  ".join(f"{level} {cost:.2f}x" for level, cost in costs.items())
    print(f"{name:16} plain {plain['seconds']:5.1f} s  {row}", *lines, sep="\n", flush=True)
    return costs, is_well


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    parser.add_argument("--levels", nargs="+", choices=LEVELS, default=LEVELS)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"there is no program called {min(unknown)}")
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(
            pool.map(lambda name: judge(name, options.levels), options.names or PROGRAMS)
        )
    for level in options.levels:
        if costs := [costs[level] for costs, _ in results if level in costs]:
            print(f"median at {level}: {statistics.median(costs):.2f}x, of {len(costs)} programs")
    return 0 if all(is_well for _, is_well in results) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Train with real libraries, plainly and at both levels, and compare weights, findings and cost."""

import argparse
import contextlib
import json
import os
import signal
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
ENVIRONMENT["CORPUS_TAKES_TURNS"] = "1"
TURN_SECONDS = 0.1


class Run:
    """A program in a process of its own. It stops itself once its imports are done."""

    def __init__(self, name: str, level: str | None, folder: Path) -> None:
        options = ["--level", level, "--report", "report.json"]
        launcher = ["-m", "torchsan", "run", *options] if level else []
        self.folder = folder
        folder.mkdir()
        with open(folder / "stdout", "w") as out, open(folder / "stderr", "w") as err:
            command = [sys.executable, *launcher, str(PROGRAMS[name])]
            self.process = subprocess.Popen(
                command, cwd=folder, env=ENVIRONMENT, stdout=out, stderr=err
            )
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def take_turn(self) -> bool:
        """Gives whether it needs another."""
        self.process.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(TURN_SECONDS)
        self.process.send_signal(signal.SIGSTOP)
        return self.process.returncode is None

    def outcome(self) -> dict[str, Any]:
        report, errors = self.folder / "report.json", (self.folder / "stderr").read_text()
        found = json.loads(report.read_text()) if report.exists() else {}
        if self.process.returncode or "bug in torchsan" in errors:
            return {**found, "failure": errors[-2000:]}
        return {**found, **json.loads((self.folder / "stdout").read_text().splitlines()[-1])}


def run(name: str, levels: list[str]) -> list[dict[str, Any]]:
    """The plain outcome, then that of each level. They take turns, as a machine's speed drifts."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        runs = []
        for level in (None, *levels):
            runs.append(Run(name, level, Path(folder, level or "plain")))
            undo.callback(runs[-1].process.kill)
        unfinished = runs
        while unfinished := [each for each in unfinished if each.take_turn()]:
            pass
        return [each.outcome() for each in runs]


def judge(name: str, levels: list[str]) -> tuple[dict[str, float], bool]:
    """Prints the program's row and its findings. Gives its costs, and whether all is well."""
    (plain, *outcomes), costs, lines, is_well = run(name, levels), {}, [], True
    if "failure" in plain:
        print(f"{name}: it fails without torchsan:\n{plain['failure']}", flush=True)
        return costs, False
    for level, checked in zip(levels, outcomes, strict=True):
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
    parser.add_argument("--length", type=int, default=1, help="multiplies the number of steps")
    options = parser.parse_args()
    ENVIRONMENT["CORPUS_LENGTH"] = str(options.length)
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

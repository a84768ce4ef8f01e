"""Sets the checker beside compute-sanitizer and ncu on a Hopper GPU, and prints two Markdown tables."""

import argparse
import contextlib
import csv
import os
import re
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
VARIANTS = ("faulty", "mended")
PASSES = 1024
WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared"
CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared"
# The counters without a suffix take in every instruction, so they serve for ldmatrix and stmatrix.
METRICS = [f"{base}{suffix}.sum" for base in (WAVEFRONTS, CONFLICTS) for suffix in ("_op_ld", "_op_st", "")]
FLAGGED = "**flags it**"
SILENT = "silent"


@dataclass(frozen=True)
class Outcome:
    text: str
    problem: str = ""  # Why the process did not end by itself.


@dataclass(frozen=True)
class Runner:
    program: str
    device: str
    folder: Path
    deadline: float

    def run(self, log_name: str, command: Sequence[str], timeout: float) -> Outcome:
        """Output goes straight to a file, so it survives whatever happens afterwards."""
        timeout = min(timeout, self.deadline - time.monotonic())
        if timeout <= 0:
            return Outcome("", "not run")
        path = self.folder / f"{log_name}.txt"
        problem = ""
        with path.open("w") as log:
            try:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
            except OSError as error:
                log.write(f"{error}\n")
                return Outcome("", "cannot start")
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                problem = "timed out"
                # The tools run our program as a child, which must end too.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
        return Outcome(path.read_text(errors="replace"), problem)

    def ask(self, question: str) -> list[list[str]]:
        outcome = self.run(question, [self.program, question], 20)
        rows = [line.split("\t") for line in outcome.text.splitlines()]
        if outcome.problem or not rows or any(len(row) != 3 for row in rows):
            sys.exit(f"`{self.program} {question}` failed: {outcome.problem}\n{outcome.text}")
        return rows


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def reports_in(outcome: Outcome) -> str:
    return "\n".join(re.findall(r"^=========.*", outcome.text, re.MULTILINE))


def verdict(outcome: Outcome) -> str:
    """A tool's error count also takes in failed driver calls and its own troubles, so read its reports."""
    reports = reports_in(outcome)
    if re.search(r"Race reported|hazard detected|Invalid __|Uninitialized __|Barrier error", reports):
        return FLAGGED
    if outcome.problem:
        return outcome.problem
    if re.search(r"^failed:.*(misaligned|illegal|launch.fail)", outcome.text, re.MULTILINE | re.IGNORECASE):
        return "GPU fault"
    summary = re.search(r"SUMMARY: (\d+) (error|hazard)", reports)
    if summary is None or "finished with" not in outcome.text or re.search("(?i)not supported", reports):
        return "failed"
    return SILENT if summary[1] == "0" else "other report"


def cleared(batch: Outcome, names: Sequence[str]) -> list[str]:
    """The kernels of a batch that ran to their end, and that no report names."""
    reports = reports_in(batch)
    named = {name for name in names if re.search(rf"\b{name}\b", reports)}
    if "SUMMARY" not in reports or (not named and verdict(batch) != SILENT):
        return []
    return [name for name in names if name not in named and re.search(rf"\b{name} finished", batch.text)]


def sanitizer_table(runner: Runner, jobs: int, timeout: float, only: str) -> tuple[str, bool]:
    kernels = [row for row in runner.ask("findings") if re.search(only, row[0])]

    def sanitize(label: str, names: Sequence[str], variant: str, tool: str) -> Outcome:
        command = ["compute-sanitizer", "--tool", tool, "--target-processes", "application-only"]
        command += ["--print-limit", "100000", "--show-backtrace", "no"]
        command += ["--report-api-errors", "no"] if tool == "memcheck" else []
        command += [runner.program, "run", ",".join(names), variant, runner.device]
        return runner.run(f"{label}.{variant}.{tool}", command, timeout)

    def screen(variant: str, tool: str) -> list[tuple[str, str, str]]:
        # A kernel that stops the simulator may well stop the GPU, and the rest of its batch with it.
        names = [name for name, ours, _ in kernels if variant == "mended" or "stopped" not in ours]
        return [(name, variant, tool) for name in cleared(sanitize("batch", names, variant, tool), names)]

    # Starting a process costs far more than a kernel. So they run in batches first, and only those that a
    # batch does not clear get a process of their own.
    with ThreadPoolExecutor(jobs) as pool:
        batches = [pool.submit(screen, variant, tool) for variant in VARIANTS for tool in TOOLS]
        said = {job: SILENT for batch in batches for job in batch.result()}
        work = [(row[0], variant, tool) for variant in VARIANTS for row in kernels for tool in TOOLS]
        work = [job for job in work if job not in said]
        answers = pool.map(lambda job: verdict(sanitize(job[0], job[:1], job[1], job[2])), work)
        said.update(zip(work, answers, strict=True))

    rows = []
    for name, ours, ours_on_twin in kernels:
        on_twin = {tool: said[name, "mended", tool] for tool in TOOLS}
        remarks = [f"{tool}: {answer}" for tool, answer in on_twin.items() if answer != SILENT]
        faulty = [said[name, "faulty", tool] for tool in TOOLS]
        rows.append([f"`{name}`", ours, *faulty, ours_on_twin, "; ".join(remarks) or SILENT])
    header = ["Kernel", "Wavesmith", *TOOLS, "Twin: Wavesmith", "Twin: compute-sanitizer"]
    return table(header, rows), set(said.values()) <= {FLAGGED, SILENT, "GPU fault"}


def read_counters(text: str) -> dict[tuple[str, str], list[float]]:
    """Each kernel's and metric's values, in the order of the launches."""
    counters: dict[tuple[str, str], list[float]] = defaultdict(list)
    for row in csv.DictReader(line for line in text.splitlines() if line.startswith('"')):
        with contextlib.suppress(KeyError, ValueError, AttributeError):
            value = float(row["Metric Value"].replace(",", ""))
            counters[row["Kernel Name"].split("(")[0], row["Metric Name"]].append(value)
    return counters


def bank_table(runner: Runner, timeout: float) -> tuple[str, bool]:
    patterns = runner.ask("banks")
    command = ["ncu", "--clock-control", "none", "--cache-control", "none", "--csv", "--print-units", "base"]
    command += ["--target-processes", "application-only"]
    command += ["--metrics", ",".join(METRICS), runner.program, "run-banks", str(PASSES), runner.device]
    outcome = runner.run("ncu", command, timeout)
    counters = read_counters(outcome.text)

    def per_instruction(name: str, base: str) -> float | None:
        suffix = "_op_ld" if name.startswith("load") else "_op_st" if name.startswith("store") else ""
        values = counters[name, f"{base}{suffix}.sum"]
        # The second launch makes PASSES more passes, so the difference is free of the kernel's set-up.
        return (values[1] - values[0]) / PASSES if len(values) == 2 else None

    rows = []
    complete = True
    for name, phases, conflicts in patterns:
        turns = int(phases) + int(conflicts)
        ours = [f"`{name}`", f"{phases} + {conflicts} = {turns}"]
        wavefronts, counted = per_instruction(name, WAVEFRONTS), per_instruction(name, CONFLICTS)
        if wavefronts is None or counted is None:
            complete = False
            rows.append([*ours, "no data", "no data", ""])
            continue
        agrees = abs(wavefronts - turns) < 0.1 and abs(counted - int(conflicts)) < 0.1
        rows.append([*ours, f"{wavefronts:.2f}", f"{counted:.2f}", "yes" if agrees else "**no**"])
    if not complete:
        print(f"ncu left gaps. {outcome.problem}\n{outcome.text[-600:]}", file=sys.stderr)
    header = ["Pattern", "Our phases + conflicts", "ncu wavefronts", "ncu conflicts", "Agree"]
    return table(header, rows), complete


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="The status is 1 if a table has gaps.")
    parser.add_argument("program", type=Path, help="the path of wavesmith_vendor_tools")
    parser.add_argument("--raw", type=Path, required=True, help="a folder for the tools' own output")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--jobs", type=int, default=16, help="sanitizer processes at once")
    parser.add_argument("--timeout", type=float, default=20, help="seconds for one process")
    parser.add_argument("--budget", type=float, default=58, help="seconds for everything")
    parser.add_argument("--only", default="", metavar="REGEX", help="the faulty kernels to run")
    parser.add_argument("--skip", choices=("ncu", "sanitizer"))
    options = parser.parse_args()
    options.raw.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + options.budget
    runner = Runner(str(options.program.resolve()), options.device, options.raw, deadline)

    results = []
    # ncu goes first and alone, since other processes on the GPU would disturb its counters.
    if options.skip != "ncu":
        results.append(bank_table(runner, options.timeout))
    if options.skip != "sanitizer":
        results.insert(0, sanitizer_table(runner, options.jobs, options.timeout, options.only))
    tables = "\n\n".join(text for text, _ in results)
    (options.raw / "tables.md").write_text(tables + "\n")
    print(tables)
    return 0 if all(complete for _, complete in results) else 1


if __name__ == "__main__":
    sys.exit(main())

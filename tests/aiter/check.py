"""Holds the emulator to AITER's kernels: it must decode them, and they must give NumPy's answers on it."""

import argparse
import json
import math
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import numpy as np
from aiter_kernels import (
    attention,
    attention_backward,
    gemm_8bit,
    gemm_bf16,
    gemm_mxfp4,
    mla_decode,
    moe,
    paged_decode,
    top_k,
)
from aiter_kernels.faults import known_fault
from aiter_kernels.launch import CHIPS, PROGRAM, Case, Kernel

FAMILIES = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        gemm_bf16,
        gemm_8bit,
        gemm_mxfp4,
        attention,
        attention_backward,
        paged_decode,
        mla_decode,
        top_k,
        moe,
    )
}
LEAST_SHARE_DECODED = 0.99


def check_decoding(folder: Path) -> bool:
    paths = [
        path.relative_to(folder) for chip in CHIPS for path in sorted(folder.glob(f"hsa/{chip}/**/*.co"))
    ]
    done = subprocess.run(
        [PROGRAM, "decode", "--json", *paths], cwd=folder, stdout=subprocess.PIPE, check=False
    )
    report = json.loads(done.stdout)
    for file in report["files"]:
        refusals = [refusal for kernel in file["kernels"] for refusal in kernel["refusals"]]
        if reason := file["error"] or next(iter(refusals), None):
            print(f"{file['path']}: {reason.splitlines()[0]}")
    print(f"{report['decoded']} of {len(paths)} code objects decode.")
    return report["decoded"] >= LEAST_SHARE_DECODED * len(paths)


def error_of(case: Case, lockstep: bool = False) -> float:
    """NaN if the launch is stopped."""
    outcome = case.launch.run(data=case.inputs, outputs=case.outputs, lockstep=lockstep)
    print(outcome.message, end="", file=sys.stderr)
    with np.errstate(invalid="ignore", over="ignore"):
        return case.error(outcome.outputs) if outcome.outputs else math.nan


def broken_rules(case: Case) -> set[str]:
    report = case.launch.run("--check", data=case.inputs).report
    # The report is empty if the launch was refused before it started.
    findings = report["check"]["findings"] if report else []
    return {f["summary"].rpartition(" [")[2][:-1] if f["kind"] != "stopped" else "stopped" for f in findings}


def judge(family: ModuleType, case: Case) -> tuple[str, str]:
    """A verdict, and the reason for it."""
    error = error_of(case)
    if error <= case.tolerance:
        return "right", f"error {error:.1e}"
    in_lockstep = error_of(case, lockstep=True)
    if in_lockstep <= case.tolerance and "shared_race" in broken_rules(case):
        return "racy", f"a race in LDS; error {error:.1e}, and {in_lockstep:.1e} in lockstep"
    if fault := known_fault(case.launch.kernel):
        avoided = error_of(family.case(case.launch.kernel, **fault.avoided_by), lockstep=True)
        if avoided <= case.tolerance:
            return "faulty", f"{fault.cause}; error {error:.1e}, and {avoided:.1e} with {fault.avoided_by}"
    return "WRONG", f"error {error:.1e}, and the limit is {case.tolerance}"


def check_kernels(family: ModuleType, kernels: Iterable[Kernel], rules: Counter[str] | None) -> Counter[str]:
    """Prints a line for each, and counts the verdicts. In `rules` it counts the kernels that break each."""
    verdicts: Counter[str] = Counter()
    for kernel in kernels:
        case = family.case(kernel)
        verdict, reason = judge(family, case)
        verdicts[verdict] += 1
        if rules is not None:
            broken = sorted(broken_rules(case))
            rules.update(broken)
            reason += f"; breaks {', '.join(broken) or 'no rule'}"
        print(f"{verdict:7}{kernel.chip} {kernel.path.parent.name}/{kernel.path.name}: {reason}", flush=True)
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a checkout of github.com/ROCm/aiter")
    parser.add_argument("--only", nargs="+", choices=["decode", *FAMILIES], default=["decode", *FAMILIES])
    parser.add_argument("--match", default="", help="run only the kernels whose paths contain this")
    parser.add_argument("--check", action="store_true", help="also list the checker's rules that each breaks")
    options = parser.parse_args()
    if not all((options.folder / "hsa" / chip).is_dir() for chip in CHIPS):
        parser.error(f"{options.folder} is not a checkout of AITER: it lacks hsa/gfx942 or hsa/gfx950")
    if not PROGRAM.is_file():
        parser.error(f"{PROGRAM} does not exist: run `make build`, or set WAVESMITH_PROGRAM")

    decodes = "decode" not in options.only or check_decoding(options.folder)
    verdicts: Counter[str] = Counter()
    rules: Counter[str] | None = Counter() if options.check else None
    for name, family in FAMILIES.items():
        if name in options.only:
            kernels = [
                kernel for kernel in family.kernels(options.folder) if options.match in str(kernel.path)
            ]
            counts = check_kernels(family, kernels, rules)
            print(f"{name}: {dict(counts)}")
            verdicts += counts
    print(f"In all: {dict(verdicts)}")
    if rules is not None:
        print(f"Kernels that break each rule: {dict(rules.most_common())}")
    if not verdicts and "decode" not in options.only:
        parser.error("no kernel matches")
    return 0 if decodes and not verdicts["WRONG"] else 1


if __name__ == "__main__":
    sys.exit(main())

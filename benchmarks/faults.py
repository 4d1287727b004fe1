"""A seeded campaign of faults in small jobs, each on a network of namespaces. It needs root.

It fails if a run breaks a check, or if a fault takes more than 10 s to be noticed.
"""

import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from program import parser_for

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/cluster"))
from fault_job import Reference
from fault_run import FAULTS, MOMENTS, Draw, Outcome, draw, run
from network import why_no_namespaces

NOTICE_SECONDS = 10


def spread(values: list[float | None]) -> str:
    known = [value for value in values if value is not None]
    return f"{statistics.median(known):.1f}, {max(known):.1f} s ({len(known)})" if known else ""


def print_table(results: list[tuple[Draw, Outcome]]) -> None:
    print("| Fault | Runs | In the launch, a step, a save | Noticed | Training again | Shrank |")
    print("|---|---|---|---|---|---|")
    for fault in FAULTS:
        outcomes = [outcome for drawn, outcome in results if drawn.fault == fault]
        landed = [outcome.landed for outcome in outcomes]
        cells = [
            fault,
            str(len(outcomes)),
            ", ".join(str(landed.count(moment)) for moment in MOMENTS),
            spread([outcome.notice_seconds for outcome in outcomes]),
            spread([outcome.train_seconds for outcome in outcomes]),
            str(sum(outcome.recompiled for outcome in outcomes)),
        ]
        print(f"| {' | '.join(cells)} |")
    print("Times are from the fault: the median, the longest, and (of how many runs).")


def is_late(outcome: Outcome) -> bool:
    return (outcome.notice_seconds or 0) > NOTICE_SECONDS


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=105)
    parser.add_argument("--only", type=int, nargs="+", help="the numbers of runs to repeat")
    parser.add_argument("--at-once", type=int, default=6)
    arguments = parser.parse_args()
    if reason := why_no_namespaces():
        sys.exit(reason)
    folder = Path(tempfile.mkdtemp(prefix="pipeshard-faults-"))
    reference = Reference(arguments.program, folder)

    def run_one(index: int) -> tuple[Draw, Outcome]:
        drawn = draw(arguments.seed, index)
        outcome = run(reference, drawn, folder / str(index))
        print(f"run {index}: {drawn} {outcome}\n", end="", file=sys.stderr)
        if not outcome.violation and not is_late(outcome):
            shutil.rmtree(folder / str(index))
        return drawn, outcome

    with ThreadPoolExecutor(arguments.at_once) as pool:
        results = list(pool.map(run_one, arguments.only or range(arguments.runs)))
    print_table(results)
    outcomes = [outcome for _, outcome in results]
    difference = max(outcome.loss_difference for outcome in outcomes)
    broken = sum(outcome.violation is not None for outcome in outcomes)
    late = sum(map(is_late, outcomes))
    print(f"Losses differ by at most {difference:.1e} of their value.")
    print(f"Of {len(results)} runs, {broken} broke a check, and {late} noticed the fault late.")
    if broken or late:
        sys.exit(f"Their files and logs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Times the shell beside stock DataFusion, and beside DuckDB and Polars if they are installed.

Builds the shell, writes about 1.5 GB of Parquet, and prints a Markdown table for each group of
queries. Exits with status 1 if two engines disagree on an answer.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

sys.dont_write_bytecode = True
import engines  # noqa: E402
from queries import GROUPS, Query  # noqa: E402
from tables import tables  # noqa: E402

ROOT = Path(__file__).resolve().parents[2]


def build_shell() -> Path:
    subprocess.run(["cargo", "build", "--release", "--features", "cli"], cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / "skewjoin"


def write_tables(args: argparse.Namespace, folder: Path) -> None:
    options = "'format.compression' 'snappy', 'format.max_row_group_size' '131072'"
    for name, sql in tables(args.scale, args.seed).items():
        copy = f"COPY ({sql}) TO '{name}.parquet' OPTIONS ({options})"
        subprocess.run([args.shell, "-c", copy], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def measure(args: argparse.Namespace, engine: str, query: Query, data: Path) -> engines.Timing | str:
    """A timing, or why there is none. The first process warms the page cache, and is given up if it is slow."""
    trial, timed = (engines.command(engine, query, runs, args.shell, data) for runs in (1, args.runs))
    if trial is None or timed is None:
        return "not run"
    try:
        engines.run(trial, args.timeout)
        return engines.run(timed, 2 * args.timeout * args.runs)
    except subprocess.TimeoutExpired:
        return f"over {args.timeout * 1000:.0f}"
    except subprocess.CalledProcessError as error:
        print(f"{engine}: {error.stderr.strip()[-200:]}", file=sys.stderr)
        return "fails"


def serial_share(busy_cores: float) -> str:
    """The share of processor time that ran on one core alone, by Amdahl's law."""
    cores = os.cpu_count() or 1
    return f"{(cores / busy_cores - 1) / (cores - 1):.0%}" if cores > 1 else "-"


def time_group(args: argparse.Namespace, group: str, data: Path) -> bool:
    """Prints the group's table, and tells whether all answers agree."""
    first, *others = names = [engine for engine in args.engines if engines.is_installed(engine)]
    ratios: dict[str, list[float]] = {engine: [] for engine in [*others, "the fastest of these"]}
    print(f"\n| {group}, ms | {' | '.join(names)} | serial |\n|{'---|' * (len(names) + 2)}")
    all_agree = True
    for name, query in GROUPS[group].items():
        results = {engine: measure(args, engine, query, data) for engine in names}
        timings = {engine: result for engine, result in results.items() if isinstance(result, engines.Timing)}
        cells = [f"{timings[engine].seconds * 1000:.0f}" if engine in timings else str(results[engine]) for engine in names]
        agree = len({timing.row for timing in timings.values()}) <= 1
        all_agree &= agree
        ours = timings.pop(first, None)
        cells.append(serial_share(ours.busy_cores) if ours else "-")
        print(f"| `{name}` | {' | '.join(cells)} |{'' if agree else ' ANSWERS DIFFER'}", flush=True)
        if ours and timings:
            own = {engine: timing.seconds / ours.seconds for engine, timing in timings.items()}
            for engine, ratio in [*own.items(), ("the fastest of these", min(own.values()))]:
                ratios[engine].append(ratio)
    print()
    for engine, found in ratios.items():
        if found:
            mean = f"{geometric_mean(found):.2f} as a geometric mean of {len(found)}"
            print(f"- {engine} / {first}: {mean}, and {min(found):.2f} at least")
    return all_agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), help="the queries to time")
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=[*engines.SHELLS, *engines.PACKAGES],
        default=["skewjoin", "stock", *engines.PACKAGES],
        help="the first is compared with the others",
    )
    parser.add_argument("--seed", type=int, default=1, help="picks the data")
    parser.add_argument("--scale", type=float, default=1, help="1 is 20 million readings")
    parser.add_argument("--runs", type=int, default=5, help="a time is the best of so many")
    parser.add_argument("--timeout", type=float, default=5, help="the seconds that a first run may take")
    parser.add_argument("--shell", type=lambda path: Path(path).resolve(), help="a shell that is built already")
    args = parser.parse_args()
    args.shell = args.shell or build_shell()
    with tempfile.TemporaryDirectory() as folder:
        write_tables(args, Path(folder))
        agreed = [time_group(args, group, Path(folder)) for group in args.groups]
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()

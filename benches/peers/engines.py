"""Running one query on one engine, in a process of its own.

Run as a program, this file is that process for DuckDB and Polars.
"""

import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from queries import Query

OFF = "SET skewjoin.enabled = false"
NO_BROADCAST = "SET skewjoin.broadcast_threshold = -1"
MERGE = "SET datafusion.optimizer.prefer_hash_join = false"

# The engines that are the shell, with their settings.
SHELLS = {
    "skewjoin": [],
    "stock": [OFF],
    "salted": [NO_BROADCAST],
    "unsalted": [NO_BROADCAST, "SET skewjoin.skew_split = false"],
    "merge": [NO_BROADCAST, MERGE],
    "stock-merge": [OFF, MERGE],
}
# The others, with the package that each needs.
PACKAGES = {"duckdb": "duckdb", "polars": "polars", "rewrite": "duckdb"}


@dataclass(frozen=True)
class Timing:
    row: str
    seconds: float
    # Processor time over elapsed time, for the whole process.
    busy_cores: float


def is_installed(engine: str) -> bool:
    return engine in SHELLS or find_spec(PACKAGES[engine]) is not None


def command(engine: str, query: Query, runs: int, shell: Path, data: Path) -> list[str] | None:
    """`None` if the engine doesn't take this query."""
    if engine in SHELLS:
        limit = ["--memory-limit", f"{query.memory_mb}m"] if query.memory_mb else []
        return [str(shell), "--format", "csv", "--data", str(data), *limit, "-c", *SHELLS[engine], *[query.sql] * runs]
    # Polars has no memory limit, and would fill the machine with the pairs that a rewrite avoids.
    if engine == "polars" and (query.memory_mb or query.rewrite):
        return None
    sql = query.rewrite if engine == "rewrite" else query.sql
    if sql is None:
        return None
    return [sys.executable, __file__, PACKAGES[engine], str(data), str(query.memory_mb or 0), *[sql] * runs]


def run(command: list[str], timeout: float) -> Timing:
    """The last row printed, and the best time. Raises what `subprocess.run` does."""

    def clocks() -> tuple[float, float]:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime, time.perf_counter()

    before = clocks()
    output = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=True).stdout
    busy, elapsed = (now - then for now, then in zip(clocks(), before))
    answers = re.findall(r"^(\d[\d,]*)\n1 row\(s\) fetched\.\s+Elapsed ([\d.]+)", output, re.MULTILINE)
    return Timing(answers[-1][0], min(float(seconds) for _, seconds in answers), busy / elapsed)


def connect(package: str, data: Path, memory_mb: int) -> Callable[[str], Sequence[int] | None]:
    files = {file.stem: str(file) for file in data.glob("*.parquet")}
    if package == "polars":
        import polars

        context = polars.SQLContext({name: polars.scan_parquet(file) for name, file in files.items()})
        return lambda sql: context.execute(sql).collect(engine="streaming").row(0)

    import duckdb

    limit = {"memory_limit": f"{memory_mb}MiB"} if memory_mb else {}
    database = duckdb.connect(config={"temp_directory": str(data / ".spill"), **limit})
    for name, file in files.items():
        database.read_parquet(file).create_view(name)
    return lambda sql: database.execute(sql).fetchone()


if __name__ == "__main__":
    answer = connect(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
    for statement in sys.argv[4:]:
        start = time.perf_counter()
        row = ",".join(map(str, answer(statement) or []))
        # As the shell prints it.
        print(f"{row}\n1 row(s) fetched.\nElapsed {time.perf_counter() - start:.4f} seconds.")

"""Times one executor against two, each held to one core, on the fleet in eight segments. Linux only.

It exits with 1 if the view is wrong afterwards, or if a goal is missed.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from compare import make_input
from engines import Runfold
from postgres import free_port
from workloads import FLEET

GOAL, ROUNDS = 1.7, 3
WORKLOAD = replace(FLEET, layout=("DISTRIBUTED BY (device_id)", ""))


@contextmanager
def running(*command: str) -> Iterator[None]:
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            time.sleep(1)
            yield
        finally:
            process.terminate()


def measure(binary: str, executors: int, drops: Path, rows: int) -> dict[str, tuple[float, float]]:
    """Each statement's seconds, and the bytes that executors sent back for each row of the table."""
    address, figures = f"127.0.0.1:{free_port()}", {}
    statements = {
        "`COPY`": f"COPY t FROM '{drops}'",
        "`REBUILD VIEW`": "REBUILD VIEW hourly",
        "`GROUP BY` on the table": "SELECT user_id % 1000, max(cpu) FROM t GROUP BY 1",
    }
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as processes:
        processes.enter_context(running(binary, "scheduler", "--listen", address))
        for core in range(executors):
            processes.enter_context(running("taskset", "-c", str(core), binary, "executor", "--scheduler", address))
        shell = Runfold(Path(scratch, "db"), WORKLOAD, binary, ("--cluster", address))

        def sent() -> int:
            return int(shell.run("SELECT coalesce(sum(bytes_sent), 0) FROM system.executors")[0][0])

        for name, sql in statements.items():
            before, seconds = sent(), shell.mean_ms([sql]) / 1000
            figures[name] = seconds, (sent() - before) / rows
            shell.run("VACUUM")
        if shell.run("SELECT sum(n) FROM hourly") != [[str(rows)]]:
            raise SystemExit("the view is wrong")
        shell.close()
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runfold", help="a release build with the cluster feature")
    parser.add_argument("--millions", type=int, default=40)
    arguments = parser.parse_args()
    rows, ratios = arguments.millions * 10**6, []
    with tempfile.TemporaryDirectory() as drops:
        make_input(WORKLOAD, Path(drops), rows)
        rounds = [[measure(arguments.runfold, count, Path(drops), rows) for count in (1, 2)] for _ in range(ROUNDS)]
    print(
        f"| {arguments.millions} million rows | One executor, s | Two, s | Ratio | Bytes sent a row |\n|---|---|---|---|---|"
    )
    for name, (_, bytes_a_row) in rounds[0][1].items():
        one, two = (statistics.median(pair[k][name][0] for pair in rounds) for k in (0, 1))
        print(f"| {name} | {one:.2f} | {two:.2f} | {one / two:.2f}x | {bytes_a_row:.4f} |")
        ratios.append(one / two)
    return int(min(ratios[:2]) < GOAL)


if __name__ == "__main__":
    sys.exit(main())

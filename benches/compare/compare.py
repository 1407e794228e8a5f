"""Times Runfold beside ClickHouse, and its rewrite beside DuckDB, on the same files in one run.

Every answer is checked against DuckDB's, after Runfold has been killed and started again. It prints
Markdown tables, and exits with 1 if an answer is wrong or a goal is missed.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import duckdb
from engines import ClickHouse, DuckDB, Engine, Runfold, Table, listed, standard_type
from workloads import DASHBOARD, DASHBOARD_BY_HOUR, WORKLOADS, Workload

FILES, INSERTS, INSERT_ROWS = 20, 400, 100
LOAD, SIZE, VACUUMED = "Load Parquet, per million rows", "Size on disk, MB", "After VACUUM FULL, MB"
CSV = "Load CSV, per million rows"
INSERT, MIXED = "Insert 100 rows", "Insert, then point query"
GOALS = {LOAD: 2, CSV: 1, SIZE: 0.5, VACUUMED: 1 / 1.35, INSERT: 5, MIXED: 5}
REWRITE_GOAL = 25


@dataclass
class Report:
    figures: dict[str, float] = field(default_factory=dict)
    answers: dict[str, Table] = field(default_factory=dict)
    cold: dict[str, float] = field(default_factory=dict)


def select_rows(workload: Workload, first: int, end: int, types: dict[str, str]) -> str:
    items = (
        f"({value})::{types.get(name, standard_type(of))} AS {name}" for name, (of, value) in workload.columns.items()
    )
    return f"SELECT {listed(items)} FROM range({first}, {end}) AS numbers (i)"


def make_input(workload: Workload, folder: Path, rows: int) -> tuple[list[Path], list[str]]:
    """Parquet files of `rows` rows in all, and small inserts of the rows that follow."""
    files = [folder / f"{k}.parquet" for k in range(FILES)]
    for k, file in enumerate(files):
        duckdb.sql(
            f"COPY ({select_rows(workload, k * rows // FILES, (k + 1) * rows // FILES, workload.file_types)}) TO '{file}'"
        )

    def literal(value: object) -> str:
        return (
            "NULL"
            if value is None
            else f"'{value}'"
            if isinstance(value, str) or hasattr(value, "hour")
            else str(value)
        )

    more = duckdb.sql(select_rows(workload, rows, rows + INSERTS * INSERT_ROWS, {})).fetchall()
    values = [f"({listed(map(literal, row))})" for row in more]
    return files, [f"INSERT INTO t VALUES {listed(values[k::INSERTS])}" for k in range(INSERTS)]


def query_ms(engine: Engine, sql: str, source: str) -> float:
    """The mean of about a second's runs."""

    def mean(runs: int) -> float:
        return engine.mean_ms([sql.format(source=source, n=run % 250) for run in range(runs)])

    return mean(max(3, min(1000, int(1000 / mean(3)))))


def measure(engine: Engine, name: str, files: list[Path], inserts: list[str], rows: int) -> Report:
    report, workload, is_judge = Report(), WORKLOADS[name], isinstance(engine, DuckDB)
    report.figures[LOAD] = engine.mean_ms([engine.load(file) for file in files]) * len(files) / (rows / 1e6)
    report.figures[SIZE] = report.figures[VACUUMED] = engine.settled_megabytes()
    fastest = {}
    for label, query in {} if is_judge else workload.queries.items():
        report.figures[label], fastest[label] = min(
            (query_ms(engine, query.sql, s), s) for s in engine.sources(query.source)
        )
    dashboard = DASHBOARD | DASHBOARD_BY_HOUR if name == "fleet" and not isinstance(engine, ClickHouse) else {}
    report.figures |= {label: query_ms(engine, sql, "t") for label, sql in dashboard.items()}
    half, point = len(inserts) // 2, workload.queries["point"].sql
    report.figures[INSERT] = engine.mean_ms(inserts[:half])
    follow = [point.format(source=fastest.get("point"), n=n) for n in range(half)]
    pairs = inserts[half:] if is_judge else [sql for pair in zip(inserts[half:], follow) for sql in pair]
    report.figures[MIXED] = 2 * engine.mean_ms(pairs)
    if isinstance(engine, Runfold):
        for label, query in workload.queries.items():
            engine.restart_cold()
            report.cold[label] = engine.mean_ms([query.sql.format(source=query.source, n=7)])
    checked = {label: (query.sql, engine.sources(query.source)[0]) for label, query in workload.queries.items()}
    for label, (sql, source) in (checked | {label: (sql, "t") for label, sql in dashboard.items()}).items():
        report.answers[label] = [row for n in (3, 41, 199) for row in engine.run(sql.format(source=source, n=n))]
    if isinstance(engine, Runfold):
        engine.run("VACUUM FULL")
        report.figures[VACUUMED] = engine.settled_megabytes()
    engine.close()
    return report


def csv_ms(engine: Engine, file: Path, rows: int) -> float:
    """The best of three loads of one file, for each million rows."""
    best = min(engine.mean_ms([engine.load(file)]) for _ in range(3))
    if engine.run("SELECT count(*) FROM t") != [[str(3 * rows)]]:
        raise SystemExit(f"{type(engine).__name__} loads CSV wrongly")
    engine.close()
    return best / (rows / 1e6)


def agree(left: Table, right: Table, tolerance: float) -> bool:
    def close(a: str, b: str) -> bool:
        try:
            return a == b or math.isclose(float(a), float(b), rel_tol=tolerance)
        except ValueError:
            return False

    return [len(row) for row in left] == [len(row) for row in right] and all(
        close(a, b) for row, other in zip(left, right) for a, b in zip(row, other)
    )


def print_table(title: str, peer_name: str, peer: Report, own: Report, goals: dict[str, float]) -> list[str]:
    """Returns the rows that miss their goal."""
    print(f"\n| {title} | {peer_name} | Runfold | Ratio | Goal |\n|---|---|---|---|---|")
    missed = []
    for label, goal in goals.items():
        ratio = peer.figures[label] / own.figures[label]
        wanted = f"{goal:.2g}x" if goal else ""
        print(
            f"| {label} | {peer.figures[label]:.4g} | {own.figures[label]:.3g} | {ratio:.2f}x | {wanted} |", flush=True
        )
        missed += [f"{title}: {label} is {ratio:.2f}x"] if ratio < goal else []
    return missed


def compare(name: str, binary: str, millions: float) -> list[str]:
    workload = WORKLOADS[name]
    rows = int(millions * workload.scale * 1e6)
    with tempfile.TemporaryDirectory() as scratch:
        files, inserts = make_input(workload, Path(scratch), rows)
        makers: list[Callable[[Path, Workload], Engine]] = [ClickHouse, partial(Runfold, binary=binary), DuckDB]
        peer, own, judge = (
            measure(make(Path(scratch, f"db{k}"), workload), name, files, inserts, rows)
            for k, make in enumerate(makers)
        )
        text = Path(scratch, "rows.csv")
        duckdb.sql(f"COPY ({select_rows(workload, 0, rows // 5, {})}) TO '{text}'")
        for k, report in enumerate((peer, own)):
            report.figures[CSV] = csv_ms(makers[k](Path(scratch, f"csv{k}"), workload), text, rows // 5)
    tolerances = {label: query.tolerance for label, query in workload.queries.items()}
    problems = [
        f"{name}: {engine} answers {label} wrongly"
        for engine, report in (("ClickHouse", peer), ("Runfold", own))
        for label, answer in report.answers.items()
        if not agree(answer, judge.answers[label], tolerances.get(label, 1e-9))
    ]
    goals = GOALS | {label: query.goal for label, query in workload.queries.items()}
    problems += print_table(f"{name}, {rows / 1e6:g} million rows, ms", "ClickHouse", peer, own, goals)
    print("\nRunfold from a cold cache, ms:", listed(f"{label} {ms:.3g}" for label, ms in own.cold.items()))
    if name == "fleet":
        goals = dict.fromkeys(DASHBOARD, float(REWRITE_GOAL)) | dict.fromkeys(DASHBOARD_BY_HOUR, 0.0)
        problems += print_table("dashboard, ms", "DuckDB", judge, own, goals)
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runfold", help="a release build")
    parser.add_argument("workloads", nargs="*", help=f"any of {listed(WORKLOADS)}; the default is all")
    parser.add_argument("--millions", type=float, default=20, help="of rows, before each workload's own scale")
    arguments = parser.parse_args()
    problems = [
        line
        for name in arguments.workloads or WORKLOADS
        for line in compare(name, arguments.runfold, arguments.millions)
    ]
    print("", *problems or ["Every answer is right, and every goal is met."], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())

"""Runfold, ClickHouse and DuckDB, each with its data in a folder and driven one statement at a time."""

import csv
import io
import os
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

import chdb.session
import duckdb
from workloads import View, Workload

Table = list[list[str]]


def standard_type(name: str) -> str:
    return name.removeprefix("LONG ").removeprefix("NULLABLE ")


def listed(items: Iterable[str]) -> str:
    return ", ".join(items)


def grouping(view: View, spellings: dict[str, str], prefix: str = "") -> str:
    """The view's query. A spelling has {} for the argument, and the default is the function's own name."""
    keys = [f"{value} AS {name}" for name, value in view.keys.items()]
    calls = [f"{spellings.get(f, f + '({})').format(x)} AS {prefix}{name}" for name, (f, x) in view.aggregates.items()]
    return f"SELECT {listed(keys + calls)} FROM t GROUP BY {listed(str(k + 1) for k in range(len(keys)))}"


def table_sql(workload: Workload) -> str:
    return f"CREATE TABLE t ({listed(f'{name} {standard_type(of)}' for name, (of, _) in workload.columns.items())})"


class Engine(ABC):
    folder: Path

    @abstractmethod
    def run(self, sql: str) -> Table: ...

    @abstractmethod
    def close(self) -> None: ...

    def load(self, file: Path) -> str:
        return f"COPY t FROM '{file}'"

    def sources(self, name: str) -> list[str]:
        """The ways to read a view. The fastest is the one that counts."""
        return [name]

    def mean_ms(self, statements: list[str]) -> float:
        started = time.perf_counter()
        for statement in statements:
            self.run(statement)
        return (time.perf_counter() - started) * 1000 / len(statements)

    def settled_megabytes(self) -> float:
        """Waits for background work, which would slow whatever is timed next."""
        time.sleep(3)
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file()) / 1e6


class Runfold(Engine):
    """A shell on a pipe. Its `Elapsed` line says that a statement is done, and durable."""

    def __init__(self, folder: Path, workload: Workload, binary: str, flags: tuple[str, ...] = ()) -> None:
        self.folder, self.binary, self.flags = folder, binary, flags
        self.start()
        self.run(f"{table_sql(workload)} {workload.layout[0]}")
        spellings = {
            "last": "last({}, ts)",
            "uniques": "approx_distinct({})",
            "p95": "approx_percentile_cont({}, 0.95)",
        }
        for name, view in workload.views.items():
            self.run(f"CREATE VIEW {name} WITH (CONTINUOUS) AS {grouping(view, spellings)}")

    def start(self) -> None:
        command = [self.binary, str(self.folder), "--format", "csv", *self.flags]
        self.shell = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def run(self, sql: str) -> Table:
        assert self.shell.stdin and self.shell.stdout
        self.shell.stdin.write(sql + ";\n")
        self.shell.stdin.flush()
        lines: list[str] = []
        while not (line := self.shell.stdout.readline()).startswith("Elapsed"):
            if not line:
                raise RuntimeError("".join(lines))
            lines.append(line)
        return list(csv.reader(lines[1:]))

    def restart_cold(self) -> None:
        """Kills it, and takes its files out of the kernel's cache."""
        self.close()
        for path in filter(Path.is_file, self.folder.rglob("*")):
            with path.open() as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.start()
        self.run("SELECT 1")

    def close(self) -> None:
        self.shell.kill()
        self.shell.wait()


class DuckDB(Engine):
    """It has no continuous views, so it computes every answer from the table, exactly."""

    def __init__(self, folder: Path, workload: Workload) -> None:
        folder.mkdir()
        self.folder, self.db = folder, duckdb.connect(folder / "duck.db")
        self.run(f"SET enable_progress_bar = false; {table_sql(workload)}")
        spellings = {"last": "arg_max({}, ts)", "uniques": "count(DISTINCT {})", "p95": "quantile_cont({}, 0.95)"}
        for name, view in workload.views.items():
            self.run(f"CREATE VIEW {name} AS {grouping(view, spellings)}")

    def run(self, sql: str) -> Table:
        return [["" if value is None else str(value) for value in row] for row in self.db.execute(sql).fetchall()]

    def load(self, file: Path) -> str:
        return f"INSERT INTO t FROM '{file}'"

    def settled_megabytes(self) -> float:
        self.run("CHECKPOINT")
        return super().settled_megabytes()

    def close(self) -> None:
        self.db.close()


class ClickHouse(Engine):
    """Materialized views into AggregatingMergeTree, with the settings that make it fastest here."""

    def __init__(self, folder: Path, workload: Workload) -> None:
        self.folder, self.views, self.db = folder, workload.views, chdb.session.Session(str(folder))
        types = {
            "TIMESTAMP": "DateTime64(6)",
            "TEXT": "LowCardinality(String)",
            "LONG TEXT": "String",
            "NULLABLE INT": "Nullable(Int32)",
        }
        self.columns = listed(f"{name} {types.get(of, of)}" for name, (of, _) in workload.columns.items())
        settings = "SETTINGS old_parts_lifetime = 1"
        for sql in (
            "CREATE DATABASE b",
            "USE b",
            "SET parallel_view_processing = 1, format_csv_null_representation = ''",
        ):
            self.run(sql)
        self.run(f"CREATE TABLE t ({self.columns}) ENGINE = MergeTree {workload.layout[1]} ORDER BY () {settings}")
        # Simple states are plain values, which are quicker to merge and need no finishing.
        simple = {f: f + "SimpleState({})" for f in ("sum", "min", "max")}
        simple["count"] = "CAST(count({}) AS SimpleAggregateFunction(sum, UInt64))"
        states = simple | {
            "avg": "avgState({})",
            "last": "argMaxState({}, ts)",
            "uniques": "uniqCombinedState(14)({})",
            "p95": "quantileTDigestState(0.95)({})",
        }
        for name, view in workload.views.items():
            query, engine = grouping(view, states, "state_"), f"AggregatingMergeTree ORDER BY ({listed(view.keys)})"
            self.run(f"CREATE TABLE {name} ENGINE = {engine} {settings}, index_granularity = 1024 AS {query}")
            self.run(f"CREATE MATERIALIZED VIEW into_{name} TO {name} AS {query}")
            for column, (function, _) in view.aggregates.items():
                value = f"state_{column}" if function in simple else f"finalizeAggregation(state_{column})"
                of = self.run(f"DESCRIBE (SELECT {value} FROM {name})")[0][1]
                self.run(f"ALTER TABLE {name} ADD COLUMN {column} {of} ALIAS {value}")

    def run(self, sql: str) -> Table:
        return list(csv.reader(io.StringIO(self.db.query(sql, "CSV").bytes().decode())))

    def load(self, file: Path) -> str:
        # Given the types, it infers none.
        if file.suffix == ".csv":
            return f"INSERT INTO t SELECT * FROM file('{file}', CSVWithNames, '{self.columns}')"
        return f"INSERT INTO t SELECT * FROM file('{file}')"

    def sources(self, name: str) -> list[str]:
        if name not in self.views:
            return [name]
        merges = {
            "count": "sum",
            "avg": "avgMerge",
            "last": "argMaxMerge",
            "uniques": "uniqCombinedMerge(14)",
            "p95": "quantileTDigestMerge(0.95)",
        }
        keys, calls = listed(self.views[name].keys), self.views[name].aggregates.items()
        merged = listed(f"{merges.get(f, f)}(state_{column}) AS {column}" for column, (f, _) in calls)
        return [f"{name} FINAL", f"(SELECT {keys}, {merged} FROM {name} GROUP BY {keys})"]

    def settled_megabytes(self) -> float:
        time.sleep(3)
        while self.run("SELECT 1 FROM system.merges"):
            time.sleep(0.2)
        return int(self.run("SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND database = 'b'")[0][0]) / 1e6

    def close(self) -> None:
        self.db.close()

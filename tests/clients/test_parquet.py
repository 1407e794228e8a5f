"""Parquet as other tools write it, loaded by the binary that RUNFOLD names."""

import datetime as dt
import json
import os
import subprocess
from decimal import Decimal

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

AT = dt.datetime.fromisoformat("2026-01-02 03:04:05+00:00")
TABLE = pa.table(
    {
        "id": pa.array([1, 2], pa.uint8()),
        "tag": pa.array(["a", None]).dictionary_encode(),
        "price": pa.array([Decimal("1.25"), None], pa.decimal128(9, 2)),
        "zoned": pa.array([AT, None], pa.timestamp("us", "America/New_York")),
        "list": [[1, None], None],
        "point": [{"x": 1.5, "name": "p"}, None],
    }
    | {unit: pa.array([AT.replace(tzinfo=None), None], pa.timestamp(unit)) for unit in ("s", "ms", "us", "ns")}
)
FIRST = {"id": 1, "tag": "a", "price": 1.25, "zoned": "2026-01-02T03:04:05Z", "list": [1, None]}
FIRST |= {"point": {"x": 1.5, "name": "p"}} | dict.fromkeys(("s", "ms", "us", "ns"), "2026-01-02T03:04:05")

WRITERS = {
    "pandas": lambda table, path: table.to_pandas().to_parquet(path),
    "polars": lambda table, path: pl.from_arrow(table).write_parquet(path),
    "duckdb": lambda table, path: duckdb.from_arrow(table).write_parquet(str(path)),
} | {
    codec: lambda table, path, codec=codec: pq.write_table(table, path, compression=codec, data_page_version="2.0")
    for codec in ("none", "snappy", "gzip", "brotli", "lz4", "zstd")
}


def load(folder, sql="SELECT * FROM t ORDER BY 1"):
    runfold, db = os.environ["RUNFOLD"], folder / ".db"
    subprocess.run([runfold, "ingest", db, "t", folder], check=True)
    return json.loads(subprocess.check_output([runfold, db, "--format", "json", "-c", sql]))


@pytest.mark.parametrize("writer", WRITERS)
def test_every_writer_and_codec(tmp_path, writer):
    WRITERS[writer](TABLE, tmp_path / "a.parquet")
    WRITERS[writer](TABLE.slice(0, 0), tmp_path / "empty.parquet")
    assert load(tmp_path) == [FIRST, dict.fromkeys(FIRST) | {"id": 2}]


def test_all_writers_into_one_table(tmp_path):
    for name, write in WRITERS.items():
        write(TABLE, tmp_path / f"{name}.parquet")
    assert load(tmp_path, "SELECT * FROM t WHERE id = 1") == [FIRST] * len(WRITERS)


def test_sparks_int96_keeps_distant_years(tmp_path):
    times = ["0001-01-01T00:00:00", "2026-01-02T03:04:05.000006", "9999-12-31T23:59:59"]
    table = pa.table({"at": pa.array(map(dt.datetime.fromisoformat, times), pa.timestamp("us"))})
    pq.write_table(table, tmp_path / "part-00000.snappy.parquet", flavor="spark", store_schema=False)
    (tmp_path / "_SUCCESS").touch()
    assert [row["at"] for row in load(tmp_path)] == times


def test_an_interval_keeps_its_months(tmp_path):
    duckdb.sql("SELECT INTERVAL '14 months 3 days 2 seconds' AS i").write_parquet(str(tmp_path / "a.parquet"))
    assert load(tmp_path, "SELECT i = INTERVAL '14 months 3 days 2 seconds' AS same FROM t") == [{"same": True}]


def test_arrow_files_from_polars(tmp_path):
    pl.DataFrame({"a": [1, 2]}).write_ipc(tmp_path / "a.arrow")
    assert load(tmp_path) == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(("whole", "fraction"), [([1], [1.5]), ({"x": 1}, {"x": 1.5})])
def test_a_nested_fraction_is_not_cut_off(tmp_path, whole, fraction):
    pq.write_table(pa.table({"a": [whole]}), tmp_path / "1.parquet")
    assert load(tmp_path) == [{"a": whole}]
    pq.write_table(pa.table({"a": [fraction]}), tmp_path / "2.parquet")
    with pytest.raises(subprocess.CalledProcessError):
        load(tmp_path)

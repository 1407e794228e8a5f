"""psycopg, psycopg2, SQLAlchemy and pandas, against the server that the PG* variables name."""

import datetime as dt
from decimal import Decimal

import pandas as pd
import psycopg
import psycopg2
import pytest
import sqlalchemy as sa

VALUES = {
    "SMALLINT": -5,
    "BIGINT": 2**62,
    "DOUBLE": -1e-300,
    "DECIMAL(20, 6)": Decimal("-12345678901234.000067"),
    "TEXT": "it's \\ %s $1 é",
    "BOOLEAN": False,
    "BYTEA": b"\0'\xff",
    "DATE": dt.date(2026, 2, 28),
    "TIME": dt.time(1, 2, 3, 4),
    "TIMESTAMP": dt.datetime.fromisoformat("2026-01-01 01:02:03.000004"),
    "TIMESTAMPTZ": dt.datetime.fromisoformat("2026-01-01 01:02:03+05:30"),
    "INTERVAL": dt.timedelta(days=3, seconds=3723, microseconds=4),
    "INT[]": [1, None, -3],
    "TEXT[]": ["a,b", 'say "hi"', "NULL", ""],
}


@pytest.fixture
def db():
    with psycopg.connect(autocommit=True) as connection:
        yield connection


@pytest.mark.parametrize("placeholder", ["%t", "%b"])
@pytest.mark.parametrize("column", VALUES)
def test_values_come_back_as_they_went(db, column, placeholder):
    db.execute(f"CREATE OR REPLACE TABLE one (x {column})")
    for value in (VALUES[column], None):
        db.execute(f"INSERT INTO one VALUES ({placeholder})", [value])
    for binary in (False, True):
        assert db.execute("SELECT x FROM one ORDER BY x IS NULL", binary=binary).fetchall() == [
            (VALUES[column],),
            (None,),
        ]
    assert db.execute(f"SELECT count(*) FROM one WHERE x = {placeholder}", [VALUES[column]]).fetchone() == (1,)


def test_a_pipeline_commits_whole_or_not_at_all(db):
    db.execute("CREATE TABLE keyed (id INT PRIMARY KEY)")
    db.cursor().executemany("INSERT INTO keyed VALUES (%s)", [[i] for i in range(20)])
    with pytest.raises(psycopg.errors.UniqueViolation):
        db.cursor().executemany("INSERT INTO keyed VALUES (%s)", [[20], [21], [0]])
    with db.transaction():
        db.execute("DELETE FROM keyed WHERE id = ANY(%s)", [[1, 2]])
        with pytest.raises(psycopg.errors.DivisionByZero), db.transaction():
            db.execute("DELETE FROM keyed")
            db.execute("SELECT 1 / 0")
    assert db.execute("SELECT count(*) FROM keyed").fetchone() == (18,)


def test_copy(db):
    db.execute("CREATE TABLE copied (id INT, note TEXT, at TIMESTAMP)")
    rows = [(1, "a\tb\n\\", VALUES["TIMESTAMP"]), (None, None, None)]
    with db.cursor().copy("COPY copied FROM STDIN") as copy:
        for row in rows:
            copy.write_row(row)
    with db.cursor().copy("COPY copied TO STDOUT") as copy:
        copy.set_types(["int4", "text", "timestamp"])
        assert list(copy.rows()) == rows


def test_psycopg2_writes_its_parameters_into_the_sql():
    with psycopg2.connect("") as connection, connection.cursor() as cursor:
        values = tuple(VALUES[name] for name in ("TEXT", "DATE", "TIMESTAMP", "TIMESTAMPTZ", "INT[]"))
        cursor.execute("SELECT %s, %s, %s, %s, %s", values)
        assert cursor.fetchone() == values


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_pandas_through_sqlalchemy(driver):
    engine = sa.create_engine(f"postgresql+{driver}://")
    times = pd.to_datetime(["2026-01-01 10:00", "2026-01-02 11:30", None]).as_unit("us")
    frame = pd.DataFrame({"City": ["Oslo", "Oslo", None], "n": [1, 2, 3], "x": [0.5, None, 2.5], "at": times})
    for _ in range(2):
        frame.to_sql("frame", engine, index=False, if_exists="replace")
    pd.testing.assert_frame_equal(pd.read_sql_table("frame", engine), frame)
    query = sa.text('SELECT "City", sum(n) AS n FROM frame WHERE at >= :since GROUP BY 1')
    assert pd.read_sql(query, engine, params={"since": times[0]}).values.tolist() == [["Oslo", 3]]


def test_sqlalchemy_reflects_tables_and_views(db):
    db.execute("CREATE TABLE sales (b TEXT DEFAULT 'x', a INT, price DECIMAL(8, 2), PRIMARY KEY (a, b))")
    db.execute("CREATE VIEW totals WITH (CONTINUOUS) AS SELECT b, count(*) AS n FROM sales GROUP BY b")
    engine, found = sa.create_engine("postgresql+psycopg://"), sa.MetaData()
    found.reflect(engine, views=True)
    sales, inspector = found.tables["sales"], sa.inspect(engine)
    assert [(c.name, str(c.type), c.nullable) for c in sales.columns] == [
        ("b", "TEXT", False),
        ("a", "INTEGER", False),
        ("price", "NUMERIC(8, 2)", True),
    ]
    assert [c.name for c in sales.primary_key] == ["a", "b"]
    assert str(sales.c.b.server_default.arg) == "'x'"
    assert [str(c.type) for c in found.tables["totals"].columns] == ["TEXT", "BIGINT"]
    assert inspector.get_view_names() == ["totals"]
    assert inspector.get_view_definition("totals").endswith("GROUP BY b")
    assert inspector.get_schema_names() == ["public"]
    assert not inspector.has_table("absent")

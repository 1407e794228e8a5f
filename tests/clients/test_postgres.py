"""psycopg, psycopg2, SQLAlchemy and pandas, against the server that the PG* variables name."""

import datetime as dt
from decimal import Decimal

import pandas as pd
import psycopg
import psycopg2
import pytest
import sqlalchemy as sa

VALUES = {
    "TINYINT": -5,
    "SMALLINT": -5,
    "DECIMAL(38, 0)": Decimal("1E+23"),
    "DECIMAL(28, 27)": Decimal("1.23456789012345678901E-7"),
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


@pytest.mark.parametrize("options", ["", "(FORMAT csv, HEADER)", "(DELIMITER '|')"])
@pytest.mark.parametrize("column", VALUES)
def test_copy_reads_what_it_writes(db, column, options):
    db.execute(f"CREATE OR REPLACE TABLE one (x {column})")
    values = [None, VALUES[column], None] + (["a|b", '"'] if column == "TEXT" else [])
    db.cursor().executemany("INSERT INTO one VALUES (%s)", [[value] for value in values])
    with db.cursor().copy(f"COPY (SELECT x AS renamed FROM one) TO STDOUT {options}") as copy:
        written = b"".join(copy)
    with db.cursor().copy(f"COPY one FROM STDIN {options}") as copy:
        copy.write(written)
    found = [row[0] for row in db.execute("SELECT x FROM one")]
    assert len(found) == 2 * len(values)
    assert all(found.count(value) == 2 * values.count(value) for value in values)


def test_lists_of_any_length_are_parameters(db):
    db.execute("CREATE TABLE codes AS SELECT '007' AS code, 7 AS n")
    for column, values, count in [("code", ["007", "x"], 1), ("code", ["7"], 0), ("code", [], 0), ("n", [], 0)]:
        assert db.execute(f"SELECT count(*) FROM codes WHERE {column} = ANY(%s)", [values]).fetchone() == (count,)


def test_a_transaction_owns_its_settings_and_its_statements(db):
    def zone_after(sql):
        db.execute(sql)
        return db.execute("SHOW timezone").fetchone()[0]

    assert zone_after("BEGIN; SET TIME ZONE 'Asia/Tokyo'; ROLLBACK") == "UTC"
    assert zone_after("BEGIN; SET TIME ZONE 'Asia/Kolkata'; SET LOCAL TIME ZONE 'Asia/Tokyo'") == "Asia/Tokyo"
    assert zone_after("COMMIT") == "Asia/Kolkata"
    long_ago = dt.datetime.fromisoformat("1900-01-01 00:00:00+00:00")
    assert db.execute("SELECT %s", [long_ago]).fetchone() == (long_ago,)
    db.execute("CREATE TABLE unchanged (x INT)")
    for failing in ("SELECT 1 / 0", "BEGIN READ ONLY; COMMIT"):
        with pytest.raises(psycopg.Error):
            db.execute(f"/* a /* nested */ comment */ INSERT INTO unchanged VALUES (1); {failing}")
    assert db.execute("SELECT count(*) FROM unchanged").fetchone() == (0,)


def test_psycopg2_writes_its_parameters_into_the_sql():
    with psycopg2.connect("") as connection, connection.cursor() as cursor:
        values = tuple(VALUES[name] for name in ("TEXT", "DATE", "TIMESTAMP", "TIMESTAMPTZ", "INT[]"))
        cursor.execute("SELECT %s, %s, %s, %s, %s", values)
        assert cursor.fetchone() == values
        cursor.execute("SELECT %s", [VALUES["BYTEA"]])
        assert bytes(cursor.fetchone()[0]) == VALUES["BYTEA"]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_pandas_through_sqlalchemy(driver):
    engine = sa.create_engine(f"postgresql+{driver}://")
    times = pd.to_datetime(["2026-01-01 10:00", "2026-01-02 11:30", None]).as_unit("us")
    frame = pd.DataFrame({"City": ["Oslo", "Oslo", None], "n": [1, 2, 3], "x": [0.5, None, 2.5], "at": times})
    for index in (True, False):
        frame.to_sql("frame", engine, index=index, if_exists="replace")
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

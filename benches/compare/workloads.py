"""The tables, views and queries that are timed, apart from any engine's spelling of them."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class View:
    """Keys map a name to an expression, and aggregates map one to a function and its argument."""

    keys: dict[str, str]
    aggregates: dict[str, tuple[str, str]]


@dataclass(frozen=True)
class Query:
    """In `sql`, {source} is the view or the table `t`, and {n} differs each time, to defeat caches."""

    source: str
    sql: str
    goal: float = 2
    tolerance: float = 1e-9


@dataclass(frozen=True)
class Workload:
    """Columns map a name to its type and to a DuckDB expression of the row number `i`."""

    columns: dict[str, tuple[str, str]]
    views: dict[str, View]
    queries: dict[str, Query]
    # Runfold's clauses after the column list, and ClickHouse's to the same end.
    layout: tuple[str, str] = ("", "")
    # Column types in the files, where they are not the table's.
    file_types: dict[str, str] = field(default_factory=dict)
    # The rows, as a share of those asked for.
    scale: float = 1


def noise(salt: int, below: int) -> str:
    return f"(hash(i, {salt}) % {below})"


ROWS = ("count", "*")
HOUR = "date_trunc('hour', ts)"
READINGS = {
    "ts": ("TIMESTAMP", "TIMESTAMP '2026-01-01' + to_seconds(i // 10000 * 60 + i % 60)"),
    "device_id": ("INT", "i % 10000"),
    "region": ("TEXT", "'region-' || hash(i % 10000) % 20"),
    "user_id": ("BIGINT", noise(1, 2_000_000)),
    "temp": ("DOUBLE", f"round(15 + i % 10000 % 17 + {noise(2, 1000)} / 100, 2)"),
    "cpu": ("DOUBLE", f"{noise(3, 1_000_000)} / 1e6"),
    "bytes": ("BIGINT", noise(4, 65536)),
}

FLEET = Workload(
    READINGS,
    {
        "by_region": View({"region": "region"}, {"n": ROWS, "mean": ("avg", "temp"), "total": ("sum", "bytes")}),
        "by_device": View(
            {"device_id": "device_id"},
            {"n": ROWS, "low": ("min", "temp"), "high": ("max", "temp"), "latest": ("last", "temp")},
        ),
        "hourly": View(
            {"bucket": HOUR, "device_id": "device_id"},
            {"n": ROWS, "mean": ("avg", "temp"), "peak": ("max", "cpu"), "total": ("sum", "bytes")},
        ),
    },
    {
        "point": Query("by_device", "SELECT n, low, high, latest FROM {source} WHERE device_id = {n}", 5),
        "small view": Query(
            "by_region", "SELECT region, n, mean, total FROM {source} WHERE region <> 'region-{n}' ORDER BY region", 5
        ),
        "one series": Query("hourly", "SELECT n, mean, peak FROM {source} WHERE device_id = {n} ORDER BY bucket"),
        "top 10": Query(
            "hourly",
            "SELECT device_id, total FROM {source} WHERE total % 250 <> {n} ORDER BY total DESC, device_id LIMIT 10",
        ),
        "table scan": Query("t", "SELECT count(*), max(cpu), sum(user_id) FROM {source} WHERE bytes > {n} * 100", 1),
    },
)

USERS = Workload(
    READINGS,
    {
        "by_user": View({"user_id": "user_id"}, {"n": ROWS, "total": ("sum", "bytes")}),
        "audience": View(
            {"bucket": HOUR, "region": "region"}, {"users": ("uniques", "user_id"), "p95": ("p95", "temp")}
        ),
    },
    {
        "point": Query("by_user", "SELECT n, total FROM {source} WHERE user_id = {n} * 7919", 5),
        "top 10": Query(
            "by_user", "SELECT user_id, total FROM {source} WHERE n > {n} % 5 ORDER BY total DESC, user_id LIMIT 10"
        ),
        "sketches": Query(
            "audience",
            "SELECT region, users, p95 FROM {source} WHERE region <> 'region-{n}' ORDER BY bucket, region",
            tolerance=0.04,
        ),
    },
)

# Long text keys with a heavy skew, decimals, NULLs, and rows in no order of time.
ORDERS = Workload(
    {
        "ts": ("TIMESTAMP", f"TIMESTAMP '2026-01-01' + to_seconds({noise(1, 90 * 86400)}::BIGINT)"),
        "customer": (
            "LONG TEXT",
            f"'customer-' || (pow({noise(2, 1_000_000)} / 1e6, 4) * 300000)::INT || '@example.org'",
        ),
        "country": ("TEXT", f"'country-' || (pow({noise(3, 1000)} / 1000, 3) * 60)::INT"),
        "price": ("DECIMAL(12, 2)", f"{noise(4, 500)} * 0.25"),
        "quantity": ("NULLABLE INT", f"nullif({noise(5, 8)}, 0)"),
    },
    {
        "by_customer": View({"customer": "customer"}, {"n": ROWS, "spent": ("sum", "price")}),
        "by_price": View({"price": "price"}, {"n": ROWS, "units": ("sum", "quantity")}),
        "daily": View({"day": "date_trunc('day', ts)", "country": "country"}, {"n": ROWS, "spent": ("sum", "price")}),
    },
    {
        "point": Query("by_customer", "SELECT n, spent FROM {source} WHERE customer = 'customer-{n}@example.org'", 5),
        "range": Query("by_price", "SELECT price, n, units FROM {source} WHERE price > {n} / 5.0 ORDER BY price"),
        "roll up": Query("daily", "SELECT country, sum(spent) FROM {source} WHERE n > {n} GROUP BY 1 ORDER BY 1"),
        "top 10": Query(
            "by_customer",
            "SELECT customer, spent FROM {source} WHERE n > {n} % 5 ORDER BY spent DESC, customer LIMIT 10",
        ),
        "table scan": Query("t", "SELECT count(quantity), sum(price) FROM {source} WHERE country <> 'country-{n}'", 1),
    },
    scale=0.5,
)

WIDE = Workload(
    {name: READINGS[name] for name in ("ts", "device_id")}
    | {
        f"m{k}": ("DOUBLE", f"{noise(k, 10 ** (2 + k % 5))} / 10") if k % 2 else ("INT", noise(k, 1000))
        for k in range(98)
    },
    {
        "by_device": View(
            {"device_id": "device_id"}, {f"a{k}": ("last" if k % 2 else "max", f"m{k}") for k in range(20)}
        )
    },
    {
        "point": Query("by_device", "SELECT a0, a1, a19 FROM {source} WHERE device_id = {n}", 5),
        "table scan": Query("t", "SELECT max(m1), sum(m2) FROM {source} WHERE m4 > {n}", 1),
    },
    scale=0.1,
)

WORKLOADS = {
    "fleet": FLEET,
    "users": USERS,
    "orders": ORDERS,
    "wide": WIDE,
    # The fleet in segments and partitions, from files whose columns need casts.
    "spread": replace(
        FLEET,
        layout=(
            "DISTRIBUTED BY (device_id) PARTITION BY RANGE (ts) (EVERY (INTERVAL '1 hour'))",
            f"PARTITION BY {HOUR}",
        ),
        file_types={"ts": "TIMESTAMP_MS", "device_id": "BIGINT", "bytes": "INT"},
        scale=0.5,
    ),
}

# Queries on the fleet's table, as a dashboard that knows of no view would send them.
DASHBOARD = {
    "regions": "SELECT region, count(*), avg(temp), sum(bytes) FROM t WHERE region <> 'region-{n}' GROUP BY 1 ORDER BY 1",
    "totals": "SELECT count(*), avg(temp), sum(bytes) FROM t WHERE region <> 'region-{n}'",
    "regions, rolled up": "SELECT region, avg(temp) FROM t WHERE region <> 'region-{n}' GROUP BY ROLLUP (region) ORDER BY 1",
    "one device": "SELECT count(*), min(temp), max(temp) FROM t WHERE device_id = {n}",
    "hottest devices": "SELECT device_id, max(temp) FROM t WHERE device_id <> {n} GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 10",
    "racks": "SELECT device_id % 100, count(*), min(temp) FROM t WHERE device_id <> {n} GROUP BY 1 ORDER BY 1",
    "active devices": "SELECT count(DISTINCT device_id) FROM t WHERE device_id <> {n}",
}
# These need the hourly view, which has a sixtieth of the table's rows, so they have no goal.
DASHBOARD_BY_HOUR = {
    "hours": f"SELECT extract(hour FROM {HOUR}), avg(temp) FROM t WHERE device_id <> {{n}} GROUP BY {HOUR} ORDER BY {HOUR}",
    "a ragged day": "SELECT max(cpu), sum(bytes) FROM t "
    "WHERE ts > TIMESTAMP '2026-01-01 03:40:00' + INTERVAL '{n} seconds' AND ts < TIMESTAMP '2026-01-02 03:10:00'",
}

"""Times `runfold serve` beside PostgreSQL with a trigger-maintained summary table, under pgbench, both with fsync.

Afterwards each summary must equal its query. It exits with 1 if one does not, or if the goal is missed.
"""

import argparse
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CLIENTS, GOAL, PASSWORD = 32, 2, "benchmark"
TABLE = "CREATE TABLE t (ts TIMESTAMP, device_id INT, region TEXT, temp DOUBLE PRECISION, bytes BIGINT)"
QUERY = "SELECT device_id, count(*) AS n, min(temp) AS low, max(temp) AS high, sum(bytes) AS total FROM {} GROUP BY device_id"
VIEW = f"CREATE VIEW summary WITH (CONTINUOUS) AS {QUERY.format('t')}"
# Once for each statement, which is PostgreSQL's quickest way, and in order of key so that it never deadlocks.
TRIGGER = f"""
CREATE TABLE summary (device_id INT PRIMARY KEY, n BIGINT, low DOUBLE PRECISION, high DOUBLE PRECISION, total BIGINT);
CREATE FUNCTION summarize() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO summary AS s {QUERY.format("added")} ORDER BY device_id ON CONFLICT (device_id) DO UPDATE
    SET n = s.n + excluded.n, low = least(s.low, excluded.low), high = greatest(s.high, excluded.high),
        total = s.total + excluded.total;
    RETURN NULL;
END $$;
CREATE TRIGGER summarize AFTER INSERT ON t REFERENCING NEW TABLE AS added EXECUTE FUNCTION summarize()"""

# pgbench pastes a variable's digits after the row's number, which gives 9,000 devices.
CHOOSE = "\\set d random(10, 99)\n\\set x random(1, 9999)\n"
ROWS = ", ".join(f"('2026-01-01 00:00:00', {k}:d, 'region-{k % 20}', {k}.:x, :x)" for k in range(1, 101))
SERIES = "SELECT now(), i * 100 + :d, 'region-' || (i % 20), random(), :x FROM generate_series(1, 100) AS i"
READ = "SELECT * FROM summary WHERE device_id = 7:d;"
SCRIPTS = {
    "Insert 100 rows": f"INSERT INTO t VALUES {ROWS};",
    "Insert 100 rows, then read one group": f"INSERT INTO t VALUES {ROWS};\n{READ}",
    "Insert 100 rows from `generate_series`": f"INSERT INTO t {SERIES};",
    "Read one group": READ,
}
JUDGED = list(SCRIPTS)[:2]


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@contextmanager
def serving(command: list[str], tools: Path, port: str, user: str | None = None) -> Iterator[dict[str, str]]:
    """Gives the environment in which clients reach the server."""
    environment = {"PATH": str(tools), "PGHOST": "127.0.0.1", "PGPORT": port, "PGUSER": "runfold"}
    environment |= {"PGDATABASE": "postgres", "PGPASSWORD": PASSWORD, "RUNFOLD_PASSWORD": PASSWORD}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL, user=user, cwd="/") as server:
        try:
            while server.poll() is None and subprocess.call(["pg_isready", "-q"], env=environment):
                time.sleep(0.1)
            yield environment
        finally:
            server.terminate()


def measure(environment: dict[str, str], summary: str, exactly: str, seconds: int) -> dict[str, float]:
    def run(*command: str, script: str = "") -> str:
        return subprocess.check_output(command, input=script, env=environment, text=True)

    run("psql", "-Xq", "-c", TABLE, "-c", summary)
    rates = {}
    for name, script in SCRIPTS.items():
        report = run("pgbench", "-n", "-c", str(CLIENTS), "-T", str(seconds), "-f", "-", script=CHOOSE + script)
        rates[name] = float(re.findall(r"tps = ([\d.]+)", report)[0])
    stored, computed = (
        run("psql", "-XqAt", "-c", f"{exactly}{sql} ORDER BY 1") for sql in ("SELECT * FROM summary", QUERY.format("t"))
    )
    if not stored or stored != computed:
        raise SystemExit("a summary does not equal its query")
    return rates


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runfold", type=Path, help="a release build")
    parser.add_argument("tools", type=Path, help="the folder that has postgres, initdb, psql and pgbench")
    parser.add_argument("--seconds", type=int, default=15)
    arguments = parser.parse_args()
    tools, port = arguments.tools.resolve(), free_port()
    with tempfile.TemporaryDirectory() as scratch:
        # PostgreSQL refuses to run as root.
        user = "nobody" if os.geteuid() == 0 else None
        if user:
            shutil.chown(scratch, user)
        initdb = [tools / "initdb", "-U", "runfold", "-A", "trust", f"{scratch}/pg"]
        subprocess.run(initdb, check=True, user=user, stdout=subprocess.DEVNULL, cwd="/")
        postgres = ["postgres", "-D", f"{scratch}/pg", "-h", "127.0.0.1", "-p", port, "-k", scratch]
        with serving([*postgres, "-c", "shared_buffers=2GB", "-c", "max_wal_size=8GB"], tools, port, user) as client:
            peer = measure(client, TRIGGER, "", arguments.seconds)
        serve = [str(arguments.runfold.resolve()), "serve", f"{scratch}/db", "--listen", f"127.0.0.1:{port}"]
        with serving(serve, tools, port) as client:
            own = measure(client, VIEW, "SET runfold.rewrite = false; ", arguments.seconds)
    print(f"| Transactions a second, {CLIENTS} clients | PostgreSQL | Runfold | Ratio |\n|---|---|---|---|")
    for name in SCRIPTS:
        print(f"| {name} | {peer[name]:,.0f} | {own[name]:,.0f} | {own[name] / peer[name]:.2f}x |")
    return int(any(own[name] < GOAL * peer[name] for name in JUDGED))


if __name__ == "__main__":
    sys.exit(main())

//! `runfold serve`, on loopback, with real clients.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::pin::pin;
use std::process::Command;
use std::time::Duration;

use futures::{SinkExt, TryStreamExt};
use tokio_postgres::binary_copy::{BinaryCopyInWriter, BinaryCopyOutStream};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::api::EXAMPLE;
use crate::support::*;

const PASSWORD: &str = "correct horse";

struct Server {
    process: Background,
    folder: tempfile::TempDir,
    port: String,
}

fn serve(folder: &tempfile::TempDir) -> Command {
    let mut command = runfold();
    command
        .current_dir(folder.path())
        .args(["serve", "db"])
        .env("RUNFOLD_PASSWORD", PASSWORD)
        .env("RUNFOLD_READER_PASSWORD", "just looking");
    command
}

impl Server {
    fn start(arguments: &[&str]) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), arguments)
    }

    fn start_in(folder: tempfile::TempDir, arguments: &[&str]) -> Self {
        std::fs::create_dir(folder.path().join("shared")).unwrap();
        let mut process = Background::start(serve(&folder).args(["--listen", "127.0.0.1:0"]).args(arguments));
        Self { port: process.word_after("Listening on 127.0.0.1:"), process, folder }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    async fn sign_in(&self, user: &str, password: &str) -> Result<Client, tokio_postgres::Error> {
        let config = format!("host=127.0.0.1 port={} user={user} password='{password}'", self.port);
        let (client, connection) = tokio_postgres::connect(&config, NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    async fn connect(&self) -> Client {
        self.sign_in("runfold", PASSWORD).await.unwrap()
    }

    fn environment(&self) -> [(&str, &str); 4] {
        [("PGHOST", "127.0.0.1"), ("PGPORT", &self.port), ("PGUSER", "runfold"), ("PGPASSWORD", PASSWORD)]
    }

    fn tool(&self, name: &str) -> Option<Command> {
        let mut command = tool(name)?;
        command.current_dir(self.folder.path()).envs(self.environment());
        Some(command)
    }
}

async fn text(client: &Client, sql: &str) -> String {
    let messages = client.simple_query(sql).await.unwrap_or_else(|error| panic!("{sql}: {error:?}"));
    let row = |message: &SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => {
            Some((0..row.len()).map(|at| row.get(at).unwrap_or("NULL")).collect::<Vec<_>>().join("|"))
        }
        _ => None,
    };
    messages.iter().filter_map(row).collect::<Vec<_>>().join("\n")
}

fn code<T>(outcome: Result<T, tokio_postgres::Error>) -> String {
    outcome.err().map_or("none".into(), |error| error.code().map_or(format!("{error:?}"), |code| code.code().into()))
}

#[tokio::test(flavor = "multi_thread")]
async fn prepared_statements_carry_values_both_ways() {
    let server = Server::start(&[]);
    let client = server.connect().await;
    text(&client, "CREATE TABLE t (id INT PRIMARY KEY, n BIGINT, x DOUBLE, s TEXT, b BOOLEAN, at TIMESTAMPTZ, day DATE, raw BYTEA, list INT[])").await;
    let insert = client.prepare("INSERT INTO t VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)").await.unwrap();
    let (at, hostile) =
        (chrono::DateTime::from_timestamp_micros(1_767_225_600_000_001).unwrap(), "'); DROP TABLE t; -- \\' $1 é\n");
    let values =
        (-1, i64::MIN, -0.1, hostile.to_owned(), true, at, at.date_naive(), vec![0u8, 39], vec![Some(1), None]);
    let (id, n, x, s, b, at, day, raw, list) = &values;
    assert_eq!(client.execute(&insert, &[id, n, x, s, b, at, day, raw, list]).await.unwrap(), 1);
    let row = client
        .query_one("SELECT * FROM t WHERE id = 0 -$1 AND s = $2 AND at >= $3 LIMIT $4", &[&1i64, s, at, &5i64])
        .await
        .unwrap();
    assert_eq!(
        (row.get(0), row.get(1), row.get(2), row.get(3), row.get(4), row.get(5), row.get(6), row.get(7), row.get(8)),
        values
    );

    let upsert = "INSERT INTO t (id, n) VALUES ($1, 0) ON CONFLICT (id) DO UPDATE SET s = $2, n = t.n + $3";
    assert_eq!(client.execute(upsert, &[id, &"new", &1i64]).await.unwrap(), 1);
    assert_eq!(client.execute("UPDATE t SET x = $1 WHERE s = $2", &[&f64::INFINITY, &"new"]).await.unwrap(), 1);
    assert_eq!(
        text(&client, "SET TIME ZONE 'Asia/Kolkata'; SELECT x, at, b, raw, list, NULL::INTERVAL, '12345678901234567890123456789012.5'::DECIMAL(38, 1) FROM t").await,
        "Infinity|2026-01-01 05:30:00.000001+05:30|t|\\x0027|{1,NULL}|NULL|12345678901234567890123456789012.5"
    );
    assert_eq!(text(&server.connect().await, "SELECT at FROM t").await, "2026-01-01 00:00:00.000001+00:00");

    let stale = client.prepare("SELECT x FROM t").await.unwrap();
    text(&client, "CREATE OR REPLACE TABLE t AS SELECT 'a' AS x").await;
    assert_eq!(code(client.query(&stale, &[]).await), "0A000");
}

#[tokio::test(flavor = "multi_thread")]
async fn errors_have_their_sqlstates() {
    let server = Server::start(&[]);
    let client = server.connect().await;
    text(&client, "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)").await;
    for (sql, expected) in [
        ("SELEC 1", "42601"),
        ("SELECT * FROM nope", "42P01"),
        ("SELECT nope FROM t", "42703"),
        ("SELECT nope(1)", "42883"),
        ("CREATE TABLE t (x INT)", "42P07"),
        ("INSERT INTO t VALUES (1)", "23505"),
        ("INSERT INTO t VALUES (NULL)", "23502"),
        ("INSERT INTO t VALUES ('x')", "22P02"),
        ("INSERT INTO t VALUES (3000000000)", "22003"),
        ("SELECT id / 0 FROM t", "22012"),
        ("SELECT arrow_cast(2000000000 + id, 'Date32') FROM t", "22008"),
        ("SELECT [arrow_cast(-9000000000000000000 * id, 'Timestamp(µs)')] FROM t", "22008"),
        ("SET client_encoding = 'LATIN1'", "0A000"),
    ] {
        assert_eq!(
            [code(client.simple_query(sql).await), code(client.execute(sql, &[]).await)],
            [expected; 2],
            "{sql}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn transactions_are_real() {
    let server = Server::start(&["--idle-transaction-timeout", "2"]);
    let (mut first, second) = (server.connect().await, server.connect().await);
    text(
        &first,
        "CREATE TABLE t (x INT); CREATE VIEW v WITH (CONTINUOUS) AS SELECT sum(x) FROM t; INSERT INTO t VALUES (1)",
    )
    .await;
    assert_eq!(code(first.simple_query("INSERT INTO t VALUES (10); SELECT 1 / 0").await), "22012");
    assert_eq!(text(&first, "BEGIN; UPDATE t SET x = 2; SELECT * FROM v").await, "2");
    assert_eq!(text(&second, "SELECT * FROM v; UPDATE t SET x = 3").await, "1");
    assert_eq!(code(first.simple_query("COMMIT").await), "40001");

    assert_eq!(code(first.simple_query("BEGIN; INSERT INTO t VALUES (10); SELECT x / 0 FROM t").await), "22012");
    assert_eq!(code(first.simple_query("SELECT 1").await), "25P02");
    assert_eq!(text(&first, "COMMIT; SELECT * FROM v").await, "3");

    // A portal gives an endless result a little at a time.
    let transaction = first.transaction().await.unwrap();
    let portal = transaction.bind("SELECT * FROM generate_series(1, 1000000000000)", &[]).await.unwrap();
    for first_row in [1i64, 4] {
        let rows = transaction.query_portal(&portal, 3).await.unwrap();
        assert_eq!((rows.len(), rows[0].get(0)), (3, first_row));
    }
    transaction.commit().await.unwrap();

    let (gone, idle) = (server.connect().await, server.connect().await);
    text(&gone, "BEGIN; INSERT INTO t VALUES (100)").await;
    text(&idle, "BEGIN; INSERT INTO t VALUES (1000)").await;
    drop(gone);
    eventually("the idle transaction is closed", async || idle.is_closed()).await;
    assert_eq!(text(&second, "SELECT * FROM v").await, "3");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cancel_request_stops_a_statement() {
    let server = Server::start(&[]);
    let client = server.connect().await;
    text(&client, "CREATE TABLE t (x BIGINT)").await;
    for endless in [
        "SELECT sum(i) FROM generate_series(1, 1000000000000) i",
        "INSERT INTO t SELECT 1 FROM range(1000000000000) WHERE random() > 1",
    ] {
        let cancel = async {
            loop {
                tokio::time::sleep(Duration::from_millis(300)).await;
                client.cancel_token().cancel_query(NoTls).await.unwrap();
            }
        };
        tokio::select! {
            outcome = client.execute(endless, &[]) => assert_eq!(code(outcome), "57014"),
            () = cancel => {}
        }
    }
    assert_eq!(text(&client, "SELECT count(*) FROM t").await, "0");
}

#[tokio::test(flavor = "multi_thread")]
async fn copy_goes_in_and_out_whole_or_not_at_all() {
    let server = Server::start(&[]);
    let client = server.connect().await;
    text(&client, "CREATE TABLE t (id INT, note TEXT)").await;
    let copy_in = async |sql: &str, data: &'static str, finishes: bool| {
        let mut sink = pin!(client.copy_in(sql).await?);
        sink.send(data.as_bytes()).await?;
        if finishes { sink.finish().await } else { Ok(0) }
    };
    let copy_out = async |sql: &str| {
        String::from_utf8(client.copy_out(sql).await.unwrap().try_collect::<Vec<_>>().await.unwrap().concat()).unwrap()
    };
    let rows = "1\ta\\tb\\\\\\n\n2\t\\N\n3\t\n";
    assert_eq!(copy_in("COPY t FROM STDIN", rows, true).await.unwrap(), 3);
    assert_eq!(copy_out("COPY t TO STDOUT").await, rows);
    assert_eq!(
        copy_out("COPY (SELECT * FROM t ORDER BY id) TO STDOUT WITH CSV HEADER").await,
        "id,note\n1,\"a\tb\\\n\"\n2,\n3,\"\"\n"
    );
    assert_eq!(code(copy_in("COPY t FROM STDIN (FORMAT csv)", "4,a\nfive,b\n", true).await), "22P02");
    copy_in("COPY t FROM STDIN (FORMAT csv)", "4,abandoned\n", false).await.unwrap();
    assert_eq!(copy_in("COPY t (note, id) FROM STDIN WITH DELIMITER AS ';' CSV", "x;4\n;\n", true).await.unwrap(), 2);

    let types = [Type::INT4, Type::TEXT];
    let mut writer = pin!(BinaryCopyInWriter::new(client.copy_in("COPY t FROM STDIN BINARY").await.unwrap(), &types));
    writer.as_mut().write(&[&6, &"\\N\t"]).await.unwrap();
    assert_eq!(writer.finish().await.unwrap(), 1);
    let out =
        client.copy_out("COPY (SELECT * FROM t WHERE id > 3 ORDER BY id) TO STDOUT (FORMAT binary)").await.unwrap();
    let rows = BinaryCopyOutStream::new(out, &types).map_ok(|row| (row.get::<i32>(0), row.get::<String>(1)));
    assert_eq!(rows.try_collect::<Vec<_>>().await.unwrap(), [(4, "x".into()), (6, "\\N\t".into())]);
}

#[tokio::test(flavor = "multi_thread")]
async fn it_is_closed_to_those_without_a_password_and_to_the_servers_files() {
    let folder = tempfile::tempdir().unwrap();
    let mut generating =
        Background::start(serve(&folder).env_remove("RUNFOLD_PASSWORD").args(["--listen", "127.0.0.1:0"]));
    let password = generating.word_after("Password for runfold: ");
    let server = Server { port: generating.word_after("Listening on 127.0.0.1:"), process: generating, folder };
    for (user, password) in
        [("runfold", PASSWORD), ("runfold", ""), ("postgres", &password), ("reader", "just looking")]
    {
        assert_eq!(code(server.sign_in(user, password).await), "28P01");
    }
    let (closed, open) =
        (server.sign_in("runfold", &password).await.unwrap(), Server::start(&["--files", "shared", "--reader"]));
    let (confined, reader) = (open.connect().await, open.sign_in("reader", "just looking").await.unwrap());
    let secret = open.path("secret.csv").display().to_string();
    std::fs::write(&secret, "x\n1\n").unwrap();
    std::os::unix::fs::symlink(open.folder.path(), open.path("shared/link")).unwrap();
    std::fs::create_dir(open.path("shared/links")).unwrap();
    std::os::unix::fs::symlink(&secret, open.path("shared/links/secret.csv")).unwrap();
    for client in [&closed, &confined] {
        text(client, "CREATE TABLE t (x INT); CREATE VIEW v WITH (CONTINUOUS) AS SELECT count(*) FROM t").await;
        for file in [&secret, "../secret.csv", "link/secret.csv", &format!("file://{secret}")] {
            for sql in [
                "COPY t FROM '{}'",
                "SELECT * FROM '{}'",
                "COPY (SELECT 2 AS x) TO '{}'",
                "EXPLAIN ANALYZE COPY (SELECT 2) TO '{}'",
            ] {
                assert_eq!(code(client.simple_query(&sql.replace("{}", file)).await), "42501", "{sql} {file}");
            }
        }
        for glob in ["COPY t FROM '*/secret.csv'", "SELECT * FROM 'links/*.csv'"] {
            assert_eq!(code(client.simple_query(glob).await), "42501", "{glob}");
        }
        assert_ne!(
            code(client.simple_query(&format!("CREATE EXTERNAL TABLE e STORED AS CSV LOCATION '{secret}'")).await),
            "none"
        );
    }
    assert_eq!(text(&confined, "COPY (SELECT 5 AS x) TO 'out.csv'; COPY t FROM 'out.csv'; SELECT * FROM t").await, "5");

    assert_eq!(text(&reader, "RESET ALL; SELECT * FROM v").await, "1");
    for sql in [
        "INSERT INTO t VALUES (1)",
        "EXPLAIN ANALYZE DELETE FROM t",
        "WITH a AS (SELECT 1) DELETE FROM t",
        "PREPARE p AS UPDATE t SET x = 1; EXECUTE p",
        "TRUNCATE t",
        "DROP VIEW v",
        "CREATE TABLE u (x INT)",
        "ALTER TABLE t ADD COLUMN y INT",
        "VACUUM",
        "COPY t FROM 'out.csv'",
        "COPY (SELECT 1) TO 'new.csv'",
    ] {
        assert_eq!(code(reader.simple_query(sql).await), "25006", "{sql}");
    }
    assert_eq!(code(reader.simple_query("SELECT rebuild_continuous_view('v')").await), "42883");
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_is_required_where_it_is_given_and_beyond_loopback() {
    let (folder, issued) =
        (tempfile::tempdir().unwrap(), rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let other_key = rcgen::KeyPair::generate().unwrap().serialize_pem();
    for (name, text) in
        [("cert.pem", issued.cert.pem()), ("key.pem", issued.signing_key.serialize_pem()), ("other.pem", other_key)]
    {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    assert_mentions(failure(serve(&folder).args(["--listen", "0.0.0.0:0"])), "--allow-plaintext");
    for (chain, key) in [("key.pem", "key.pem"), ("cert.pem", "other.pem"), ("cert.pem", "absent.pem")] {
        assert_mentions(
            failure(serve(&folder).args(["--listen", "127.0.0.1:0", "--tls-cert", chain, "--tls-key", key])),
            "for TLS",
        );
    }
    assert_mentions(
        failure(serve(&folder).args(["--listen", "127.0.0.1:0", "--files", "."])),
        "would let clients reach",
    );
    let server = Server::start_in(folder, &["--tls-cert", "cert.pem", "--tls-key", "key.pem"]);
    assert_eq!(code(server.sign_in("runfold", PASSWORD).await), "28000");
    let Some(mut psql) = server.tool("psql") else { return };
    assert_eq!(stdout(psql.args(["-XAtc", "SELECT 1", "sslmode=verify-full sslrootcert=cert.pem"])), "1\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn limits_hold_and_sigterm_drains() {
    let mut server = Server::start(&["--max-connections", "2", "--watch", "t=shared"]);
    let mut raw = std::net::TcpStream::connect(format!("127.0.0.1:{}", server.port)).unwrap();
    raw.write_all(b"\0\0\0\x16\0\x03\0\0user\0runfold\0\0p\x10\0\0\0").unwrap();
    let mut reply = Vec::new();
    raw.read_to_end(&mut reply).unwrap();
    assert_mentions(String::from_utf8_lossy(&reply), "outside the limit of 10000");

    let (busy, idle) = (server.connect().await, server.connect().await);
    assert_eq!(code(server.sign_in("runfold", PASSWORD).await), "53300");
    assert_eq!(code(idle.simple_query(&" ".repeat(17 << 20)).await), "54000");
    assert_mentions(
        failure(runfold().arg(server.path("db"))),
        &format!("psql -h 127.0.0.1 -p {} -U runfold", server.port),
    );
    std::fs::write(server.path("shared/a.csv"), "x\n1\n").unwrap();
    server.process.word_after("a.csv: 1 row");

    text(&busy, "BEGIN; INSERT INTO t VALUES (2)").await;
    server.process.terminate();
    eventually("the idle connection is closed", async || idle.is_closed()).await;
    text(&busy, "COMMIT").await;
    assert!(server.process.child.wait().unwrap().success());
    assert_eq!(read_csv(&server.path("db"), "SELECT sum(x) FROM t"), "3");
}

#[tokio::test(flavor = "multi_thread")]
async fn grafanas_queries_are_answered_and_use_views() {
    let server = Server::start(&[]);
    let client = server.connect().await;
    text(&client, "CREATE TABLE \"Readings\" (ts TIMESTAMPTZ, host TEXT, cpu DOUBLE);
        CREATE VIEW minutes WITH (CONTINUOUS) AS SELECT time_bucket('1 minute', ts) AS minute, host, avg(cpu) FROM \"Readings\" GROUP BY 1, 2;
        INSERT INTO \"Readings\" SELECT to_timestamp(1767225600 + i), 'a', i FROM generate_series(0, 3599) AS i").await;
    let on_path = "quote_ident(table_schema) IN (SELECT CASE WHEN trim(s[i]) = '\"$user\"' THEN user ELSE trim(s[i]) END
        FROM generate_series(array_lower(string_to_array(current_setting('search_path'),','),1),
            array_upper(string_to_array(current_setting('search_path'),','),1)) as i, string_to_array(current_setting('search_path'),',') s)";
    let tables = format!("SELECT CASE WHEN {on_path} THEN quote_ident(table_name) ELSE quote_ident(table_schema) || '.' || quote_ident(table_name) END AS \"table\"
        FROM information_schema.tables WHERE quote_ident(table_schema) NOT IN ('information_schema', 'pg_catalog') ORDER BY CASE WHEN {on_path} THEN 0 ELSE 1 END, 1");
    let columns = format!("SELECT quote_ident(column_name) AS \"column\", data_type AS \"type\" FROM information_schema.columns
        WHERE CASE WHEN array_length(parse_ident('minutes'),1) = 2
            THEN quote_ident(table_schema) = (parse_ident('minutes'))[1] AND quote_ident(table_name) = (parse_ident('minutes'))[2]
            ELSE quote_ident(table_name) = 'minutes' AND {on_path} END");
    assert_eq!(text(&client, "SELECT current_setting('server_version_num')::int/100 as version").await, "1700");
    assert_eq!(text(&client, "SELECT extversion FROM pg_extension WHERE extname = 'timescaledb'").await, "");
    assert_eq!(text(&client, &tables).await, "\"Readings\"\nminutes");
    assert_eq!(text(&client, &columns).await, "minute|timestamp with time zone\nhost|text\navg|double precision");
    let panel = "SELECT floor(extract(epoch from ts)/300)*300 AS \"time\", host, avg(cpu) FROM \"Readings\"
        WHERE ts BETWEEN '2026-01-01T00:02:30.5Z' AND '2026-01-01T00:09:59Z' GROUP BY 1, 2 ORDER BY 1";
    assert_eq!(text(&client, panel).await, "1767225600|a|225\n1767225900|a|449.5");
    assert_mentions(text(&client, &format!("EXPLAIN {panel}")).await, "RunScanExec: view=minutes");
}

#[test]
fn psql_runs_the_example_and_describes_it() {
    let server = Server::start(&[]);
    if server.tool("psql").is_none() {
        return;
    }
    let psql = |arguments: &[&str]| {
        stdout(server.tool("psql").unwrap().args(["-XA", "-v", "ON_ERROR_STOP=1"]).args(arguments))
    };
    std::fs::write(server.path("example.sql"), EXAMPLE).unwrap();
    assert_eq!(
        psql(&["-f", "example.sql"]),
        "CREATE TABLE\nCREATE VIEW\nINSERT 0 10\nINSERT 0 100\nINSERT 0 1000\nc1|count|sum\n1|10|55\n2|100|5050\n3|1000|500500\n(3 rows)\n"
    );
    psql(&["-c", "CREATE TABLE keyed (b TEXT DEFAULT 'x', a DECIMAL(8, 2), at TIMESTAMP, PRIMARY KEY (a, b))"]);
    std::fs::write(server.path("rows.csv"), "a,b\n1.5,y\n").unwrap();
    for (command, expected) in [
        ("\\dt", "public|con_view_test_t1|table|runfold\npublic|keyed|table|runfold\n(2 rows)"),
        ("\\dv", "public|con_view1|view|runfold\n(1 row)"),
        ("\\d", "(3 rows)"),
        (
            "\\d keyed",
            "b|text||not null|'x'\na|numeric(8,2)||not null|\nat|timestamp without time zone|||\nIndexes:\n    \"keyed_pkey\" PRIMARY KEY, btree (a, b)",
        ),
        ("\\d+ con_view1", "SELECT c1, COUNT(*), SUM(c2) FROM con_view_test_t1 GROUP BY c1"),
        ("\\d+ keyed", "keyed_pkey"),
        ("\\dt+", " bytes|"),
        ("\\dn", "public|runfold"),
        ("\\l", "runfold|runfold|UTF8"),
        ("\\copy keyed (a, b) FROM rows.csv CSV HEADER", "COPY 1"),
        ("UPDATE keyed SET at = now(); DELETE FROM keyed; DROP TABLE keyed", "UPDATE 1\nDELETE 1\nDROP TABLE"),
    ] {
        assert_mentions(psql(&["-c", command]), expected);
    }
}

#[test]
fn psycopg_and_pandas_work() {
    pytest("test_postgres.py", &Server::start(&[]).environment());
}

#[tokio::test(flavor = "multi_thread")]
async fn pgbench_with_32_clients_leaves_every_view_equal_to_its_query() {
    let server = Server::start(&[]);
    let client = server.connect().await;
    let queries = [
        "SELECT device, count(*), sum(x), max(x) FROM t GROUP BY 1",
        "SELECT x % 7, count(DISTINCT device), min(x) FROM t GROUP BY 1",
    ];
    text(&client, "CREATE TABLE t (device INT, x BIGINT) DISTRIBUTED BY (device); SET runfold.rewrite = false").await;
    for (at, query) in queries.iter().enumerate() {
        text(&client, &format!("CREATE VIEW v{at} WITH (CONTINUOUS) AS {query}")).await;
    }
    let script =
        "\\set d random(1, 50)\nBEGIN;\nINSERT INTO t SELECT :d + i % 3, :d * i FROM generate_series(1, 99) AS i;
        SELECT * FROM v0 WHERE device = :d;\nEND;\nINSERT INTO t VALUES (:d, -1);\nSELECT * FROM v1;";
    std::fs::write(server.path("script.sql"), script).unwrap();
    for protocol in ["simple", "extended", "prepared"] {
        let Some(mut pgbench) = server.tool("pgbench") else { return };
        assert_mentions(
            stdout(pgbench.args(["-n", "-c", "32", "-j", "2", "-t", "4", "-f", "script.sql", "-M", protocol])),
            "128/128",
        );
    }
    assert_eq!(text(&client, "SELECT count(*) FROM t").await, "38400");
    for (at, query) in queries.iter().enumerate() {
        assert_eq!(
            text(&client, &format!("SELECT * FROM v{at} ORDER BY 1")).await,
            text(&client, &format!("{query} ORDER BY 1")).await
        );
    }
}

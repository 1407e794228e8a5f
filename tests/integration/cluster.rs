//! A scheduler and two executors, as real processes on loopback.

use std::time::Duration;

use runfold::{Builder, Database, ErrorKind};

use crate::sql_files::{FILES, run_file};
use crate::support::*;

const VIEW: &str = "SELECT device, count(*) AS n, sum(x) AS total FROM t GROUP BY device";
const TOTALS: &str = "SELECT count(*), sum(n), sum(total) FROM v";

struct Cluster {
    scheduler: Background,
    address: String,
    executors: Vec<Background>,
    folder: tempfile::TempDir,
}

impl Cluster {
    async fn start() -> Self {
        let (folder, mut scheduler) =
            (tempfile::tempdir().unwrap(), Background::start(runfold().args(["scheduler", "--listen", "127.0.0.1:0"])));
        let address = scheduler.word_after("Scheduling on ");
        let executor = |_| {
            Background::start(runfold().env("TMPDIR", folder.path()).args([
                "executor",
                "--tasks",
                "1",
                "--scheduler",
                &address,
            ]))
        };
        let cluster = Self { executors: (0..2).map(executor).collect(), scheduler, address, folder };
        let db = cluster.builder().open(cluster.path("probe")).await.unwrap();
        run(&db, "CREATE TABLE t AS SELECT generate_series(1, 200000) AS x").await;
        let probe = async || {
            try_batches(&db, "SELECT sum(x % 2) FROM t").await.is_ok()
                && number(&db, "SELECT count(*) FROM system.executors").await == 2
        };
        eventually("both executors take tasks", probe).await;
        cluster
    }

    /// It sends everything that it can, however small.
    fn builder(&self) -> Builder {
        Database::builder().cluster(&self.address).cluster_min_rows(0)
    }

    fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    /// A database with an empty table and its view, and a folder `drops` of eight files with this many rows each.
    async fn database(&self, location: &str, rows: u64) -> Database {
        let db = self.builder().open(location).await.unwrap();
        run(&db, &format!("CREATE TABLE t (device INT, x BIGINT) DISTRIBUTED BY (device); CREATE VIEW v WITH (CONTINUOUS) AS {VIEW}")).await;
        for file in 0..8 {
            let path = self.path(&format!("drops/{file}.{}", ["parquet", "csv"][file % 2]));
            run(
                &db,
                &format!("COPY (SELECT i % 100 AS device, 3 AS x FROM generate_series(1, {rows}) AS i) TO '{path}'"),
            )
            .await;
        }
        db
    }
}

/// A fresh prefix on the loopback S3 server, whose endpoint and keys `.ci/run` gives to every process.
fn s3_root() -> Option<String> {
    is_provided("RUNFOLD_TEST_S3_PORT").then(|| {
        let endpoint = format!("http://127.0.0.1:{}", std::env::var("RUNFOLD_TEST_S3_PORT").unwrap());
        assert_eq!(
            ["AWS_ENDPOINT", "AWS_ACCESS_KEY_ID"].map(|name| std::env::var(name).unwrap()),
            [&endpoint, "runfold"]
        );
        format!("s3://runfold/{}", uuid::Uuid::new_v4())
    })
}

async fn run_sql_files(cluster: &Cluster, root: &str) {
    let builder = cluster.builder();
    futures::future::join_all(FILES.iter().map(|name| run_file(name, &builder, root))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sql_files_give_the_embedded_answers_over_a_folder() {
    let cluster = Cluster::start().await;
    run_sql_files(&cluster, &cluster.path("files")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sql_files_give_the_embedded_answers_over_s3() {
    let Some(root) = s3_root() else { return };
    run_sql_files(&Cluster::start().await, &root).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn both_executors_do_each_kind_of_job_and_only_states_come_back() {
    let cluster = Cluster::start().await;
    for location in [Some(cluster.path("db")), s3_root()].into_iter().flatten() {
        let db = cluster.database(&location, 20_000).await;
        let scan = "SELECT device % 2, sum(x) FROM t WHERE x + 1 > 0 GROUP BY 1";
        for sql in [&format!("COPY t FROM '{}'", cluster.path("drops")), "REBUILD VIEW v", "VACUUM FULL", scan, TOTALS]
        {
            let work = async || {
                cells(&batches(&db, "SELECT address, tasks, rows_sent FROM system.executors ORDER BY 1").await)
            };
            let before = work().await;
            run(&db, sql).await;
            let after = work().await;
            assert!(
                after.len() == 2 && after.iter().all(|executor| !before.contains(executor)),
                "{sql}: {before:?} {after:?}"
            );
        }
        assert!(number(&db, "SELECT sum(rows_sent) FROM system.executors").await < 1000);
        assert_mentions(run(&db, &format!("EXPLAIN {scan}")).await.concat(), "runs=[AggregateExec: mode=Partial");

        // These rows are only in the log.
        run(&db, "INSERT INTO t VALUES (500, 1), (501, 1); DELETE FROM t WHERE device = 501").await;
        assert_eq!(run(&db, TOTALS).await, ["101 160001 480001"]);
        assert_eq!(run(&db, "SELECT sum(x) FROM t").await, ["480001"]);
        assert_eq!(error(&db, "SELECT sum(x / (device - 7)) FROM t").await.sqlstate(), "22012");
        db.close().await.unwrap();
        let embedded = Database::open(&location).await.unwrap();
        assert_eq!(run(&embedded, TOTALS).await, ["101 160001 480001"]);
        assert_sound(&embedded).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn small_work_stays_on_the_coordinator_and_the_shell_can_be_one() {
    let cluster = Cluster::start().await;
    cluster.database(&cluster.path("db"), 100).await.close().await.unwrap();
    let db = Database::builder().cluster(&cluster.address).open(cluster.path("db")).await.unwrap();
    run(&db, &format!("COPY t FROM '{}'; REBUILD VIEW v; SELECT * FROM t; {TOTALS}", cluster.path("drops"))).await;
    assert_eq!(number(&db, "SELECT count(*) FROM system.executors").await, 0);
    db.close().await.unwrap();

    let coordinating = ["--cluster", &cluster.address, "--cluster-min-rows", "0"];
    stdout(runfold().args(["ingest", &cluster.path("db"), "t", &cluster.path("drops")]).args(coordinating));
    let sql = format!("{TOTALS}; SELECT count(*) > 0 AS used FROM system.executors");
    assert_mentions(
        stdout(runfold().args([&cluster.path("db"), "--format", "csv", "-c", &sql]).args(coordinating)),
        "100,1600,4800\nused\ntrue",
    );
    std::fs::write(cluster.path("bad.csv"), "device,x\n1,2\n1,oops\n").unwrap();
    let refusal =
        failure(runfold().args(["ingest", &cluster.path("db"), "t", &cluster.path("bad.csv")]).args(coordinating));
    assert_mentions(refusal, "bad.csv: line 3: column x: 'oops'");
    assert_mentions(failure(runfold().args(["scheduler", "--listen", "0.0.0.0:0"])), "every interface");
}

#[tokio::test(flavor = "multi_thread")]
async fn losing_an_executor_in_mid_load_changes_nothing_and_losing_the_scheduler_commits_nothing() {
    let mut cluster = Cluster::start().await;
    let (db, data) = (cluster.database(&cluster.path("db"), 300_000).await, cluster.folder.path().join("db/data"));
    let copy = format!("COPY t FROM '{}'", cluster.path("drops"));
    let kill_once_it_writes = async |victim: &mut Background| {
        let before = files_in(&data);
        while files_in(&data).iter().filter(|file| !before.contains(file)).count() < 2 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        assert!(db.progress().is_some(), "the load was over before the kill");
        victim.kill();
    };
    let has_no_leftovers = async || {
        let named = run(&db, "SELECT files FROM system.parts UNION SELECT files FROM system.runs").await.concat();
        files_in(&data).iter().all(|file| named.contains(file.file_name().unwrap().to_str().unwrap()))
    };
    let (rows, ()) = tokio::join!(number(&db, &copy), kill_once_it_writes(&mut cluster.executors[0]));
    assert_eq!((rows, run(&db, TOTALS).await), (2_400_000, vec!["100 2400000 7200000".into()]));
    run(&db, "VACUUM").await;
    eventually("only the table's and the view's files are left", &has_no_leftovers).await;

    let (refusal, ()) = tokio::join!(error(&db, &copy), kill_once_it_writes(&mut cluster.scheduler));
    assert_mentions(&refusal, &format!("the scheduler at {} can't be reached", cluster.address));
    assert_eq!(refusal.kind(), ErrorKind::Storage);
    eventually("the abandoned load's files are swept", &has_no_leftovers).await;
    db.close().await.unwrap();
    let embedded = Database::open(cluster.path("db")).await.unwrap();
    assert_eq!(run(&embedded, TOTALS).await, ["100 2400000 7200000"]);
    assert_sound(&embedded).await;
}

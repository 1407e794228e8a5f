//! Databases on object stores: one that fails on demand, and a real S3 server on loopback.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use runfold::object_store::memory::InMemory;
use runfold::object_store::path::Path;
use runfold::object_store::*;
use runfold::{Builder, Database, ErrorKind, Location};

use crate::faults::{Fault, Plan, prepare, verify, workload};
use crate::processes::Shell;
use crate::support::*;

#[derive(Debug)]
struct Faulty {
    inner: Arc<InMemory>,
    plan: Arc<Plan>,
}

impl std::fmt::Display for Faulty {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("faulty")
    }
}

async fn call<T>(plan: &Plan, work: impl Future<Output = Result<T>>) -> Result<T> {
    let (takes_effect, fails) = plan.next_call();
    let outcome = if takes_effect { Some(work.await) } else { None };
    outcome
        .filter(|_| !fails)
        .unwrap_or_else(|| Err(Error::Generic { store: "faulty", source: "injected fault".into() }))
}

#[async_trait::async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        call(&self.plan, self.inner.put_opts(path, payload, options)).await
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        call(&self.plan, self.inner.put_multipart_opts(path, options)).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        call(&self.plan, self.inner.get_opts(path, options)).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let (inner, plan) = (Arc::clone(&self.inner), Arc::clone(&self.plan));
        let delete = move |path: Path| {
            let (inner, plan) = (Arc::clone(&inner), Arc::clone(&plan));
            async move { call(&plan, inner.delete(&path)).await.map(|()| path) }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (listing, plan) = (self.inner.list(prefix), Arc::clone(&self.plan));
        stream::once(async move { call(&plan, async { Ok(listing) }).await }).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        call(&self.plan, self.inner.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        call(&self.plan, self.inner.copy_opts(from, to, options)).await
    }
}

fn on(store: Arc<impl ObjectStore>) -> Builder {
    Database::builder().object_store(store).reader_grace(Duration::ZERO)
}

/// As if the writer's lease had run out.
async fn expire_lease(store: &InMemory) {
    store.delete(&"db/WRITER".into()).await.unwrap();
}

async fn fail_every_call(fault: Fault) {
    let template = Arc::new(InMemory::new());
    prepare(on(Arc::clone(&template)).open("db").await.unwrap()).await;
    for at in 0.. {
        let (inner, plan) = (Arc::new(template.fork()), Plan::new(fault, at));
        let inserts =
            workload(on(Arc::new(Faulty { inner: Arc::clone(&inner), plan: Arc::clone(&plan) })), Location::from("db"))
                .await;
        expire_lease(&inner).await;
        verify(on(inner).open("db").await.unwrap_or_else(|error| panic!("{plan:?}: {error}")), &inserts, &plan).await;
        if !plan.struck() {
            assert!(at > 50 && inserts.iter().all(|insert| insert.2), "{plan:?}");
            return;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_request_fails() {
    fail_every_call(Fault::Before).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn each_reply_is_lost() {
    fail_every_call(Fault::After).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_whose_reply_is_lost_is_acknowledged_and_counted_once() {
    let commit_with_fault_at = async |at| {
        let (inner, plan) = (Arc::new(InMemory::new()), Plan::new(Fault::After, at));
        let db = on(Arc::new(Faulty { inner: Arc::clone(&inner), plan: Arc::clone(&plan) }))
            .writer_lease(Duration::from_secs(3600))
            .open("db")
            .await
            .unwrap();
        run(&db, LEDGER).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
        let calls = plan.calls.load(std::sync::atomic::Ordering::SeqCst);
        run(&db, &small_insert(1)).await;
        assert_eq!(
            number(&on(inner).read_only(true).open("db").await.unwrap(), "SELECT sum(n) FROM v").await,
            SMALL_ROWS
        );
        (calls, plan.struck())
    };
    let (calls_before_the_commit, _) = commit_with_fault_at(usize::MAX).await;
    assert_eq!(commit_with_fault_at(calls_before_the_commit).await, (calls_before_the_commit, true));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_live_writer_is_respected_and_a_stale_one_is_fenced_out() {
    let store = Arc::new(InMemory::new());
    let live = on(Arc::clone(&store)).writer_lease(Duration::from_secs(2)).open("db").await.unwrap();
    assert_eq!(on(Arc::clone(&store)).open("db").await.unwrap_err().kind(), ErrorKind::Locked);
    live.close().await.unwrap();

    let stale = on(Arc::clone(&store)).writer_lease(Duration::from_secs(3600)).open("db").await.unwrap();
    run(&stale, &format!("{LEDGER}; {}", small_insert(1))).await;
    expire_lease(&store).await;
    let successor = on(Arc::clone(&store)).open("db").await.unwrap();
    run(&successor, &small_insert(2)).await;
    // Trimming the log must not free the stale writer's next commit number.
    close_with_checkpoint(successor).await;
    assert_mentions(error(&stale, &small_insert(100)).await, "taken over");
    assert_eq!(error(&stale, "SELECT * FROM v").await.kind(), ErrorKind::Closed);
    assert_eq!(number(&on(store).open("db").await.unwrap(), "SELECT sum(sum) FROM v").await, 9);
}

#[tokio::test(flavor = "multi_thread")]
async fn replaced_files_last_for_the_grace_period_and_then_a_reader_must_retry() {
    let store = Arc::new(InMemory::new());
    let data_files = async || store.list(Some(&"db/data".into())).count().await;
    let db = on(Arc::clone(&store)).reader_grace(Duration::from_secs(3600)).open("db").await.unwrap();
    run(&db, &format!("{LEDGER}; {}", large_insert(1))).await;
    let reader = on(Arc::clone(&store)).read_only(true).open("db").await.unwrap();
    let slow_query = reader.sql("SET runfold.rewrite = false; SELECT sum(batch) FROM t").await.unwrap();
    run(&db, &format!("{}; {}; {}", large_insert(2), large_insert(3), large_insert(4))).await;
    db.close().await.unwrap();
    assert_eq!(joined(&slow_query.clone().collect().await.unwrap()), [LARGE_ROWS.to_string()]);
    let _writer = on(Arc::clone(&store)).open("db").await.unwrap();
    eventually("only the merged files", async || data_files().await == 2).await;
    assert_eq!(runfold::Error::from(slow_query.collect().await.unwrap_err()).kind(), ErrorKind::Conflict);
    assert_eq!(number(&reader, "SELECT sum(batch) FROM t").await, 10 * LARGE_ROWS);
}

#[test]
fn on_a_real_s3_server() {
    let Ok(port) = std::env::var("RUNFOLD_TEST_S3_PORT") else {
        // Written directly, since the test harness would swallow a print.
        return writeln!(
            std::io::stderr(),
            "skipped: the S3 test, which needs the loopback server that .ci/run starts"
        )
        .unwrap();
    };
    let command = || {
        let mut command = runfold();
        command
            .env_clear()
            .env("AWS_ENDPOINT", format!("http://127.0.0.1:{port}"))
            .env("AWS_ALLOW_HTTP", "true")
            .env("AWS_REGION", "us-east-1");
        command.env("AWS_ACCESS_KEY_ID", "runfold").env("AWS_SECRET_ACCESS_KEY", "runfold-test");
        command
    };
    let root = format!("s3://runfold/{}", uuid::Uuid::new_v4());
    let (db, copy, local) = (format!("{root}/db"), format!("{root}/copy"), tempfile::tempdir().unwrap());
    let mut writer = Shell::start(command().arg(&db));
    let inserts = (1..=5).flat_map(|batch| [large_insert(batch), small_insert(batch)]);
    let files = [
        format!("COPY (SELECT * FROM t WHERE batch = 1) TO '{root}/drops/one.parquet'"),
        format!("COPY t FROM '{root}/drops/*.parquet'"),
    ];
    LEDGER.split(';').map(str::to_owned).chain(inserts).chain(files).for_each(|sql| drop(writer.ask(&sql).unwrap()));
    let count = |db: &str, mode: &[&str]| {
        stdout(command().arg(db).args(mode).args(["--format", "csv", "-c", "SELECT sum(n) AS n FROM v"]))
    };
    let expected = format!("n\n{}\n", 6 * (LARGE_ROWS + SMALL_ROWS));
    assert_eq!(count(&db, &["--read-only"]), expected);
    assert_mentions(failure(command().args([&db, "-c", "SELECT 1"])), "already open for writing");
    stdout(command().args(["backup", &db, &copy]));
    stdout(command().args(["backup", &copy]).arg(local.path()));
    drop(writer);
    for location in [&db, &copy, local.path().to_str().unwrap()] {
        assert_eq!(count(location, &[]), expected);
        stdout(command().args(["check", location]));
    }
    assert_mentions(failure(command().args([&root, "-c", "SELECT 1"])), "not a Runfold database");
}

//! Runs `tests/sql/*.slt`, each on a fresh folder. The statement `REOPEN` checkpoints and reopens it.
//! `ANSWER query` checks that the query gives the same rows with and without the rewrite, and gives the views that it read.

use runfold::{Builder, Database, Error, Session};
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};

use crate::support::{assert_sound, cells, close_with_checkpoint, views_answering};

struct Connection {
    builder: Builder,
    location: String,
    db: Database,
    session: Session,
}

#[async_trait::async_trait]
impl AsyncDB for Connection {
    type Error = Error;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>, Error> {
        if sql == "REOPEN" {
            close_with_checkpoint(self.db.clone()).await;
            self.db = self.builder.clone().open(&self.location).await?;
            self.session = self.db.session();
            return Ok(DBOutput::StatementComplete(0));
        }
        if sql == "CHECK" {
            assert_sound(&self.db).await;
            return Ok(DBOutput::StatementComplete(0));
        }
        if let Some(query) = sql.strip_prefix("ANSWER ") {
            let views = views_answering(&self.session, query).await;
            return Ok(DBOutput::Rows {
                types: vec![DefaultColumnType::Any],
                rows: vec![vec![if views.is_empty() { "none".into() } else { views.join(" ") }]],
            });
        }
        // In a failed transaction this fails too, and then it is off already.
        let _ = self.session.execute("SET runfold.rewrite = false").await;
        let frame = self.session.sql(sql).await?;
        let types = vec![DefaultColumnType::Any; frame.schema().fields().len()];
        Ok(DBOutput::Rows { types, rows: cells(&frame.collect().await?) })
    }

    async fn shutdown(&mut self) {}
}

/// Each connection gets a database of its own under `root`, which is a folder or a URL.
pub async fn run_file(name: &str, builder: &Builder, root: &str) {
    let mut runner = Runner::new(|| async {
        let location = format!("{root}/{}", uuid::Uuid::new_v4());
        let db = builder.clone().open(&location).await?;
        Ok(Connection { session: db.session(), db, builder: builder.clone(), location })
    });
    let mut failures = Vec::new();
    for record in sqllogictest::parse_file(format!("{}/tests/sql/{name}.slt", env!("CARGO_MANIFEST_DIR"))).unwrap() {
        failures.extend(runner.run_async(record).await.err().map(|error| error.display(false).to_string()));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

macro_rules! sql_files {
    ($($name:ident),+) => {
        #[cfg(feature = "cluster")]
        pub const FILES: &[&str] = &[$(stringify!($name)),+];
        $(
        #[tokio::test(flavor = "multi_thread")]
        async fn $name() {
            let folder = tempfile::tempdir().unwrap();
            run_file(stringify!($name), &Database::builder(), folder.path().to_str().unwrap()).await;
        }
    )+};
}
sql_files!(
    tables,
    views,
    aggregates,
    time,
    transactions,
    upserts,
    changes,
    partitions,
    alter,
    maintenance,
    rewrite,
    joins,
    nested_views,
    gapfill
);

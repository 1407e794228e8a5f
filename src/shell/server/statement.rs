//! Running one statement, whichever protocol brought it.

use std::sync::Arc;

use itertools::Itertools;
use pgwire::messages::PgWireBackendMessage as Backend;
use pgwire::messages::startup::ParameterStatus;
use runfold::arrow::array::{RecordBatch, StringArray};
use runfold::arrow::datatypes::SchemaRef;
use runfold::datafusion::physical_plan::SendableRecordBatchStream;
use runfold::{ClientCopy, Outcome, unless_cancelled};

use super::catalog::CatalogQuery;
use super::connection::Connection;
use super::settings::{Settings, words_of};
use super::wire::{Failure, Result};
use crate::output::stream_of;

pub enum Reply {
    Rows(SendableRecordBatchStream),
    /// With its command tag.
    Done(String),
}

/// A statement's words in upper case, as far as only spaces, brackets and comments part them.
pub fn keywords(sql: &str) -> impl Iterator<Item = String> {
    let mut rest = sql;
    std::iter::from_fn(move || {
        let mut depth = 0;
        loop {
            rest = match (rest.chars().next()?, depth) {
                _ if rest.starts_with("/*") => {
                    depth += 1;
                    &rest[2..]
                }
                (_, 1..) if rest.starts_with("*/") => {
                    depth -= 1;
                    &rest[2..]
                }
                (_, 0) if rest.starts_with("--") => rest.split_once('\n')?.1,
                (next, 0) if !next.is_whitespace() && next != '(' => break,
                (next, _) => &rest[next.len_utf8()..],
            };
        }
        let word;
        (word, rest) =
            rest.split_at(rest.find(|character: char| !character.is_ascii_alphabetic()).unwrap_or(rest.len()));
        (!word.is_empty()).then(|| word.to_ascii_uppercase())
    })
}

pub fn verb(sql: &str) -> String {
    keywords(sql).next().unwrap_or_default()
}

/// Whether it is sure to be a query, which does nothing until its rows are read.
pub fn is_query(verb: &str) -> bool {
    matches!(verb, "SELECT" | "VALUES" | "TABLE" | "SHOW" | "EXPLAIN" | "DESCRIBE")
}

fn tag_of(sql: &str, outcome: &Outcome) -> String {
    let words = keywords(sql).take(4).filter(|word| !matches!(&word[..], "OR" | "REPLACE")).collect_vec();
    match (outcome, &words.iter().map(String::as_str).collect_vec()[..]) {
        (Outcome::Inserted(rows) | Outcome::Exported(rows), ["COPY", ..]) => format!("COPY {rows}"),
        (Outcome::Inserted(rows), ["CREATE", ..]) => format!("SELECT {rows}"),
        (Outcome::Inserted(rows), _) => format!("INSERT 0 {rows}"),
        (Outcome::Updated(rows), _) => format!("UPDATE {rows}"),
        (Outcome::Deleted(rows), _) => format!("DELETE {rows}"),
        (_, [verb @ ("CREATE" | "DROP" | "ALTER" | "START" | "REBUILD"), what, ..]) => format!("{verb} {what}"),
        (_, ["TRUNCATE", ..]) => "TRUNCATE TABLE".into(),
        (_, ["END", ..]) => "COMMIT".into(),
        (_, words) => words.first().copied().unwrap_or_default().into(),
    }
}

impl Connection {
    /// Statements that are sent together commit together, so with `is_followed` a change opens a transaction.
    pub async fn run(&mut self, sql: &str, is_followed: bool) -> Result<Reply> {
        let verb = verb(sql);
        let changes = ["INSERT", "UPDATE", "DELETE", "COPY", "CREATE", "DROP", "ALTER", "TRUNCATE", "WITH", "EXECUTE"];
        if is_followed && changes.contains(&&verb[..]) && !self.session.in_transaction() {
            self.session.execute("BEGIN").await?;
            self.is_implicit = true;
        }
        if let Some(reply) = Box::pin(self.run_here(&verb, sql)).await? {
            return Ok(reply);
        }
        let session = self.session.clone();
        let running = async {
            Ok::<_, Failure>(match session.execute(sql).await? {
                Outcome::Rows(frame) => Reply::Rows(frame.execute_stream().await?),
                outcome => Reply::Done(tag_of(sql, &outcome)),
            })
        };
        let reply = unless_cancelled(running, self.cancelled()).await;
        self.is_implicit &= self.session.in_transaction();
        self.end_settings(reply.is_ok() && matches!(&verb[..], "COMMIT" | "END")).await?;
        self.pass_on_notices().await.and(reply)
    }

    /// Once a transaction is over, undoes its `SET LOCAL`s and, unless it committed, its `SET`s.
    async fn end_settings(&mut self, has_committed: bool) -> Result {
        let Some(after) = self.settings_after.take_if(|_| !self.session.in_transaction()) else { return Ok(()) };
        let before = self.settings.reported().collect_vec();
        self.settings.restore(&self.session, if has_committed { &after.commit } else { &after.rollback }).await?;
        self.report_settings(&before).await
    }

    async fn report_settings(&mut self, before: &[(String, String)]) -> Result {
        for (name, value) in self.settings.reported().filter(|setting| !before.contains(setting)).collect_vec() {
            self.wire.send(Backend::ParameterStatus(ParameterStatus::new(name, value))).await?;
        }
        Ok(())
    }

    pub async fn pass_on_notices(&mut self) -> Result {
        for notice in self.session.take_notices() {
            self.wire.notice("NOTICE", "00000", &notice).await?;
        }
        Ok(())
    }

    /// Runs the statements that are the server's business, and gives `None` for the session's.
    async fn run_here(&mut self, verb: &str, sql: &str) -> Result<Option<Reply>> {
        let done = |tag: &str| Ok(Some(Reply::Done(tag.into())));
        match verb {
            "COMMIT" | "END" if self.session.has_failed() => Box::pin(self.run("ROLLBACK", false)).await.map(Some),
            "ABORT" => Box::pin(self.run("ROLLBACK", false)).await.map(Some),
            _ if self.session.has_failed() => Ok(None),
            "BEGIN" | "START" if self.session.in_transaction() => {
                if keywords(sql).any(|word| word == "ONLY" || word == "SERIALIZABLE") {
                    return Err(Failure::new("25001", "a transaction's mode must be given before its first statement"));
                }
                if !std::mem::take(&mut self.is_implicit) {
                    self.wire.notice("WARNING", "25001", "there is already a transaction in progress").await?;
                }
                done("BEGIN")
            }
            "COPY" => match ClientCopy::parse(sql)? {
                Some(copy) if copy.is_outgoing => self.copy_out(&copy).await.map(Some),
                Some(copy) => self.copy_in(&copy, sql).await.map(Some),
                None => Ok(None),
            },
            "SET" | "RESET" | "DISCARD" => self.change_settings(verb, sql).await,
            "DEALLOCATE" => match words_of(sql).pop().unwrap_or_default() {
                name if name == "all" => {
                    self.statements.clear();
                    self.session.execute(sql).await?;
                    done("DEALLOCATE ALL")
                }
                name => Ok(self.statements.remove(&name).map(|_| Reply::Done(verb.into()))),
            },
            // Connection pools send these, and there is never anything to undo.
            "UNLISTEN" | "CLOSE" if words_of(sql).iter().all(|word| word == "all") => done(verb),
            _ => Ok(self.answer(verb, sql).await?.map(Reply::Rows)),
        }
    }

    /// The rows of a query on settings or on the catalog.
    async fn answer(&self, verb: &str, sql: &str) -> Result<Option<SendableRecordBatchStream>> {
        if verb == "SHOW" {
            let row =
                |(name, value)| RecordBatch::try_from_iter([(name, Arc::new(StringArray::from(vec![value])) as _)]);
            return Ok(self.settings.show(sql).map(row).transpose()?.map(stream_of));
        }
        match matches!(verb, "SELECT" | "WITH").then(|| CatalogQuery::parse(sql)).flatten() {
            Some(query) => self.server.catalog.answer(query, &self.session, &self.settings).await.map(Some),
            None => Ok(None),
        }
    }

    /// The columns of a statement, without running it.
    pub async fn columns_of(&self, sql: &str) -> Result<Option<SchemaRef>> {
        let verb = verb(sql);
        if !is_query(&verb) && !matches!(&verb[..], "WITH" | "EXECUTE") {
            return Ok(None);
        }
        match self.answer(&verb, sql).await? {
            Some(rows) => Ok(Some(rows.schema())),
            None => Ok(self.session.describe(sql).await?.columns),
        }
    }

    async fn change_settings(&mut self, verb: &str, sql: &str) -> Result<Option<Reply>> {
        let (before, mut tag) = (self.settings.reported().collect_vec(), verb);
        if verb != "SET" && words_of(sql) == ["all"] {
            if self.session.in_transaction() {
                return Err(Failure::new("25001", format!("{verb} ALL can't run inside a transaction")));
            }
            self.session = self.server.session_for(Some(&self.settings.user));
            self.settings = Settings::at_startup(&self.session, &self.first_parameters).await?;
            if verb == "DISCARD" {
                self.statements.clear();
                tag = "DISCARD ALL";
            }
        } else if verb == "DISCARD" {
            return Ok(None);
        } else {
            let after =
                self.session.in_transaction().then(|| self.settings_after.get_or_insert_with(|| self.settings.kept()));
            if !self.settings.change(&self.session, sql, after).await? {
                return Ok(None);
            }
        }
        self.report_settings(&before).await?;
        Ok(Some(Reply::Done(tag.into())))
    }
}

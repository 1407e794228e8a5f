//! Adding Arrow batches to a table.

use std::future::IntoFuture;

use arrow::array::RecordBatch;
use datafusion::physical_plan::SendableRecordBatchStream;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::Session;
use crate::error::{Error, Result};
use crate::exec::debug_as_name;

/// What `append` takes: a batch, several, or a stream of them.
pub trait IntoBatches {
    /// The batches as a stream. If it yields an error, nothing is inserted.
    fn into_batches(self) -> BoxStream<'static, Result<RecordBatch>>;
}

impl IntoBatches for RecordBatch {
    fn into_batches(self) -> BoxStream<'static, Result<RecordBatch>> {
        [self].into_batches()
    }
}

impl<const N: usize> IntoBatches for [RecordBatch; N] {
    fn into_batches(self) -> BoxStream<'static, Result<RecordBatch>> {
        Vec::from(self).into_batches()
    }
}

impl IntoBatches for Vec<RecordBatch> {
    fn into_batches(self) -> BoxStream<'static, Result<RecordBatch>> {
        stream::iter(self).map(Ok).boxed()
    }
}

impl IntoBatches for SendableRecordBatchStream {
    fn into_batches(self) -> BoxStream<'static, Result<RecordBatch>> {
        self.err_into().boxed()
    }
}

impl<E: Into<Error> + 'static> IntoBatches for BoxStream<'static, Result<RecordBatch, E>> {
    fn into_batches(self) -> BoxStream<'static, Result<RecordBatch>> {
        self.err_into().boxed()
    }
}

/// An append that starts when it is awaited, and gives the number of rows added or updated.
#[must_use = "an append does nothing until it is awaited"]
pub struct Append {
    pub(super) session: Session,
    pub(super) table: String,
    pub(super) batches: BoxStream<'static, Result<RecordBatch>>,
    pub(super) on_conflict: Option<String>,
    pub(super) sequence: Option<(String, u64)>,
}
debug_as_name!(Append);

impl Append {
    /// Says what to do with a row whose primary key is taken, in the words that follow SQL's `ON CONFLICT`:
    /// `"DO NOTHING"`, or `"DO UPDATE SET a = coalesce(excluded.a, t.a)"`. Rows that share a key apply in order.
    pub fn on_conflict(mut self, clause: impl Into<String>) -> Self {
        self.on_conflict = Some(clause.into());
        self
    }

    /// Makes a retry safe. The table remembers each writer's highest number, in the same commit as
    /// the rows; an append whose number is not higher adds nothing and gives 0. So each writer must
    /// send its appends one at a time, with rising numbers.
    pub fn sequence(mut self, writer: impl Into<String>, number: u64) -> Self {
        self.sequence = Some((writer.into(), number));
        self
    }
}

impl IntoFuture for Append {
    type Output = Result<u64>;
    type IntoFuture = BoxFuture<'static, Result<u64>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { session, table, batches, on_conflict, sequence } = self;
        Box::pin(async move {
            session
                .as_statement(async {
                    session.context().await?.append(&table, batches, on_conflict.as_deref(), sequence).await
                })
                .await
        })
    }
}

//! Reading runs: filtered by key, and merged.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::PhysicalExpr;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::feed::{Test, is_among, passes};
use super::{Layout, merge};
use crate::arrays::{KeySet, batch_bytes, retype_batch};
use crate::error::Result;
use crate::exec::Batches;
use crate::storage::{Block, Piece, Pieces, Role, ValueRanges, prune_to_ranges};

/// What a selective filter leaves of each block is gathered into batches of about this size.
const GATHER_BYTES: usize = 1 << 16;

#[derive(Clone)]
pub struct RunReader {
    pub layout: Layout,
    /// Where the layout's columns are in the runs.
    columns: Arc<[usize]>,
    tests: Vec<Test>,
    /// A query's own, which may fail on some keys.
    filter: Option<Test>,
    cached: bool,
}

impl RunReader {
    /// Reads every column, and leaves the cache as it is.
    pub fn whole(layout: &Layout) -> Self {
        Self {
            columns: (0..layout.schema.fields().len()).collect(),
            layout: layout.clone(),
            tests: Vec::new(),
            filter: None,
            cached: false,
        }
    }

    /// Reads the aggregates at ascending positions, through the cache. Revisions need the first, which is the row count.
    pub fn selecting(layout: &Layout, aggregates: &[usize]) -> Result<Self> {
        let (layout, columns) = layout.select(aggregates)?;
        Ok(Self { layout, columns: columns.into(), tests: Vec::new(), filter: None, cached: true })
    }

    /// Reads only the groups whose keys pass.
    pub fn passing(self, filter: Option<Arc<dyn PhysicalExpr>>) -> Self {
        self.keeping(filter.map(passes))
    }

    /// Like [`Self::passing`], for a filter that may fail.
    pub fn filtered_by(self, filter: Option<Arc<dyn PhysicalExpr>>) -> Self {
        Self { filter: filter.map(passes), ..self }
    }

    pub fn keeping(mut self, test: Option<Test>) -> Self {
        self.tests.extend(test);
        self
    }

    fn read(&self, run: &Piece) -> Batches {
        let (columns, schema, cached) = (Arc::clone(&self.columns), Arc::clone(&self.layout.schema), self.cached);
        let batches = match run.batch() {
            Some(batch) => stream::iter([batch
                .project(&columns)
                .and_then(|batch| retype_batch(&batch, &schema))
                .map_err(Into::into)])
            .boxed(),
            None => {
                let load = move |block: Block| {
                    let (columns, schema) = (Arc::clone(&columns), Arc::clone(&schema));
                    async move { block.load(&columns, &schema, cached).await }
                };
                stream::iter(run.blocks().to_vec()).then(load).boxed()
            }
        };
        self.tests.iter().fold(batches, |batches, test| filtered(batches, Arc::clone(test)))
    }

    /// The states of runs of one place, given oldest first. For a revision, which older runs will
    /// be read with, the rows that replace stay marked.
    pub fn merge(&self, runs: &[Arc<Piece>], giving: Role, memory: MemoryReservation) -> Result<Batches> {
        let Some(filter) = self.filter.clone() else {
            return merge(&self.layout, runs.iter().map(|run| (self.read(run), run.role)).collect(), giving, memory);
        };
        // The filter may fail on a group that a later run removes. That batch then goes through, to be filtered once merged.
        let has_failed = Arc::new(AtomicBool::new(false));
        let (early, failed) = (Arc::clone(&filter), Arc::clone(&has_failed));
        let early: Test = Arc::new(move |batch| {
            early(batch).or_else(|_| {
                failed.store(true, Ordering::Relaxed);
                Ok(BooleanArray::from(vec![true; batch.num_rows()]))
            })
        });
        let merged = merge(
            &self.layout,
            runs.iter().map(|run| (filtered(self.read(run), Arc::clone(&early)), run.role)).collect(),
            giving,
            memory,
        )?;
        let late = move |batch: RecordBatch| {
            if has_failed.load(Ordering::Relaxed) {
                Ok(filter_record_batch(&batch, &filter(&batch)?)?)
            } else {
                Ok(batch)
            }
        };
        Ok(merged.map(move |batch| late(batch?)).boxed())
    }
}

fn filtered(batches: Batches, test: Test) -> Batches {
    let gather = move |mut batches: stream::Fuse<Batches>| {
        let test = Arc::clone(&test);
        async move {
            let (mut kept, mut bytes): (Vec<RecordBatch>, _) = (Vec::new(), 0);
            while bytes < GATHER_BYTES
                && let Some(batch) = batches.try_next().await?
            {
                if let Some(passes) = Some(test(&batch)?).filter(BooleanArray::has_true) {
                    let batch = filter_record_batch(&batch, &passes)?;
                    bytes += batch_bytes(&batch);
                    kept.push(batch);
                }
            }
            let batch = kept.first().map(|first| concat_batches(first.schema_ref(), &kept)).transpose()?;
            Ok(batch.map(|batch| (batch, batches)))
        }
    };
    stream::try_unfold(batches.fuse(), gather).boxed()
}

/// The states that runs of one place, given oldest first, have for some keys.
pub async fn states_of(
    layout: &Layout,
    runs: Pieces,
    keys: &Arc<KeySet>,
    memory: MemoryReservation,
) -> Result<RecordBatch> {
    if runs.is_empty() {
        return Ok(RecordBatch::new_empty(Arc::clone(&layout.schema)));
    }
    let ranges: Vec<_> = keys
        .columns()
        .iter()
        .enumerate()
        .filter_map(|(key, values)| ValueRanges::of(key, values).transpose())
        .try_collect()?;
    let runs = prune_to_ranges(runs, &layout.schema, &ranges).await?;
    let reader = RunReader { cached: true, ..RunReader::whole(layout) }.keeping(Some(is_among(Arc::clone(keys))));
    let batches: Vec<RecordBatch> = reader.merge(&runs, Role::Run, memory)?.try_collect().await?;
    Ok(concat_batches(&layout.schema, &batches)?)
}

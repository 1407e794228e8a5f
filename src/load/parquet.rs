//! Reading the row groups of anyone's Parquet file.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema, TimeUnit};
use datafusion::datasource::file_format::parquet::Int96Coercer;
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::file::metadata::FooterTail;

use super::options::option;
use super::{Chunk, Chunks, Reading, Rows, SourceFile, intervals};
use crate::catalog::stored_type;
use crate::error::{Error, Result};
use crate::exec::BATCH_ROWS;
use crate::storage::read_row_group;

pub struct ParquetFile {
    store: Arc<dyn ObjectStore>,
    path: Path,
    metadata: ArrowReaderMetadata,
    /// The columns that are read as bytes, and hold intervals.
    intervals: Vec<usize>,
}

impl ParquetFile {
    pub async fn open(runtime: &RuntimeEnv, file: &SourceFile) -> Result<Arc<Self>> {
        let (store, path) = file.object(runtime)?;
        let not_parquet = || {
            Error::invalid(format!(
                "it is not a Parquet file, or its end is cut off; name another format with {}",
                option("format", "csv")
            ))
        };
        let tail_start = file.bytes.checked_sub(8).ok_or_else(not_parquet)?;
        let tail = FooterTail::try_from(&store.get_range(&path, tail_start..file.bytes).await?[..])
            .map_err(|_| not_parquet())?;
        let start = tail_start.checked_sub(tail.metadata_length() as u64).ok_or_else(not_parquet)?;
        let (parquet, intervals) = intervals::decode_footer(&store.get_range(&path, start..tail_start).await?)?;
        let as_written = ArrowReaderMetadata::try_new(Arc::clone(&parquet), ArrowReaderOptions::new())?;
        // As nanoseconds, an INT96 outside the years 1677 to 2262 would wrap.
        let schema = Int96Coercer::new(as_written.parquet_schema(), as_written.schema(), &TimeUnit::Microsecond)
            .coerce()
            .unwrap_or_else(|| Schema::clone(as_written.schema()));
        // Text is decoded straight into the form that tables hold.
        let as_view = |field: &FieldRef| match field.data_type() {
            text if !text.is_null() && stored_type(text) == DataType::Utf8View => {
                field.as_ref().clone().with_data_type(DataType::Utf8View)
            }
            _ => field.as_ref().clone(),
        };
        let schema = Arc::new(Schema::new(schema.fields().iter().map(as_view).collect::<Vec<_>>()));
        let metadata = ArrowReaderMetadata::try_new(parquet, ArrowReaderOptions::new().with_schema(schema))?;
        Ok(Arc::new(Self { store, path, metadata, intervals }))
    }

    /// No rows, under the file's columns.
    pub fn columns(&self) -> Result<Rows> {
        let empty = arrow::array::RecordBatch::new_empty(Arc::clone(self.metadata.schema()));
        Ok(Rows::typed(intervals::restore(empty, &self.intervals)?, 0))
    }

    /// The rows and bytes of each row group.
    pub fn sizes(&self) -> impl Iterator<Item = (u64, u64)> {
        let groups = self.metadata.metadata().row_groups().iter();
        groups.map(|group| (group.num_rows().unsigned_abs(), group.compressed_size().unsigned_abs()))
    }

    pub fn chunks(self: Arc<Self>, row_groups: Range<usize>, reading: Arc<Reading>) -> Chunks {
        let mut before = 0;
        let placed = |(at, (rows, bytes))| {
            before += rows;
            (at, before - rows, bytes)
        };
        let groups: Vec<_> = self.sizes().enumerate().map(placed).filter(|(at, ..)| row_groups.contains(at)).collect();
        let columns = stream::iter([self.columns().map(Chunk::from)]);
        let read = move |(row_group, mut offset, bytes): (usize, u64, u64)| {
            let (file, reading) = (Arc::clone(&self), Arc::clone(&reading));
            async move {
                let fetch = |ranges: Vec<Range<u64>>| {
                    let file = Arc::clone(&file);
                    async move { Ok(file.store.get_ranges(&file.path, &ranges).await?) }
                };
                let mut decoder =
                    read_row_group(file.metadata.clone(), row_group, ProjectionMask::all(), BATCH_ROWS, fetch).await?;
                reading.meter.advance(bytes, 0);
                let next = move || {
                    // The parquet crate panics on some damaged pages.
                    let batch = catch_unwind(AssertUnwindSafe(|| decoder.as_mut()?.next()));
                    let batch = batch.transpose()?.map_err(|_| Error::invalid("a page is damaged"));
                    Some(batch.and_then(|batch| {
                        let rows = Rows::typed(intervals::restore(batch?, &file.intervals)?, offset);
                        offset += rows.batch.num_rows() as u64;
                        Ok(Chunk::from(rows))
                    }))
                };
                Ok::<_, Error>(stream::iter(std::iter::from_fn(next)))
            }
        };
        columns.chain(stream::iter(groups).then(read).try_flatten()).boxed()
    }
}

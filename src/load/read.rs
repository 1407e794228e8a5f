//! Dividing files among readers, each of which gives batches of the table.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::fit::Fitter;
use super::options::Compression;
use super::parquet::ParquetFile;
use super::{Chunk, Chunks, Format, Reading, SourceFile, sequential};
use crate::catalog::TableDef;
use crate::error::{Error, Result};
use crate::exec::{self, Batches};
use crate::tasks::share_woken;

const CONCURRENT_FOOTERS: usize = 16;

/// As much of a file as can be read by itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Slice {
    file: Arc<SourceFile>,
    /// `None` for all of a file in another format than Parquet.
    row_groups: Option<Range<usize>>,
    pub bytes: u64,
    #[serde(skip)]
    opened: Option<Arc<ParquetFile>>,
}

fn is_parquet(file: &SourceFile, reading: &Reading) -> bool {
    file.format(&reading.options) == Format::Parquet && file.compression(&reading.options) == Compression::None
}

/// A slice for each row group of a Parquet file, and for each other file. A file of no bytes has no rows.
pub async fn slices_of(files: &[SourceFile], reading: &Arc<Reading>) -> Result<Vec<Slice>> {
    let of_file = |file: &SourceFile| {
        let (file, reading) = (Arc::new(file.clone()), Arc::clone(reading));
        async move {
            let whole = Slice { file: Arc::clone(&file), row_groups: None, bytes: file.bytes, opened: None };
            if !is_parquet(&file, &reading) {
                return Ok::<_, Error>(vec![whole]);
            }
            let opened = ParquetFile::open(reading.state.runtime_env(), &file)
                .await
                .map_err(|error| error.within(&file.name))?;
            let slice = |row_groups, bytes| Slice {
                row_groups: Some(row_groups),
                bytes,
                opened: Some(Arc::clone(&opened)),
                ..whole.clone()
            };
            let slices = opened.sizes().enumerate().map(|(at, (_, bytes))| slice(at..at + 1, bytes)).collect_vec();
            // A file with no rows must still have the table's columns.
            Ok(if slices.is_empty() { vec![slice(0..0, 0)] } else { slices })
        }
    };
    let opening = files.iter().filter(|file| file.bytes > 0).map(of_file).collect_vec();
    stream::iter(opening).buffered(CONCURRENT_FOOTERS).try_concat().await
}

/// The chunks of a slice of the file, or without one of all of it.
pub(super) fn chunks_of(file: &SourceFile, slice: Option<&Slice>, reading: &Arc<Reading>) -> Chunks {
    let (file, reading) = (file.clone(), Arc::clone(reading));
    if file.bytes == 0 {
        return stream::empty().boxed();
    }
    if !is_parquet(&file, &reading) {
        return sequential::chunks_of_file(file, reading);
    }
    let opened = slice.and_then(|slice| slice.opened.clone());
    let row_groups = slice.and_then(|slice| slice.row_groups.clone()).unwrap_or(0..usize::MAX);
    let open = async move {
        let opened = match opened {
            Some(opened) => opened,
            None => ParquetFile::open(reading.state.runtime_env(), &file).await?,
        };
        Ok::<_, Error>(opened.chunks(row_groups, reading))
    };
    stream::once(open).try_flatten().boxed()
}

/// Decodes and fits one chunk, on the thread that calls it.
type Job = Box<dyn FnOnce() -> Result<RecordBatch> + Send>;
type Jobs = BoxStream<'static, Job>;

fn jobs(chunks: Chunks, fitter: Fitter, name: &str) -> Jobs {
    let source = Arc::new((fitter, name.to_owned()));
    let job = move |chunk: Result<Chunk>| {
        let source = Arc::clone(&source);
        Box::new(move || {
            chunk.and_then(|chunk| source.0.fit(&chunk.decode()?)).map_err(|error| error.within(&source.1))
        }) as Job
    };
    chunks.map(job).boxed()
}

/// Has `count` readers take turns at the jobs.
fn shared(jobs: Jobs, count: usize) -> Vec<Batches> {
    let jobs = Arc::new(tokio::sync::Mutex::new(jobs.fuse()));
    let next = |jobs: Arc<tokio::sync::Mutex<stream::Fuse<Jobs>>>| async {
        let job = jobs.lock().await.next().await?;
        share_woken();
        Some((job(), jobs))
    };
    (0..count).map(|_| stream::unfold(Arc::clone(&jobs), next).boxed()).collect()
}

/// A stream's rows, fitted to `table`, for `count` readers.
pub fn read_chunks(
    chunks: Chunks,
    name: &str,
    table: &Arc<TableDef>,
    reading: &Arc<Reading>,
    count: usize,
) -> Vec<Batches> {
    shared(jobs(chunks, Fitter::new(table, Vec::new(), reading), name), count)
}

/// The slices' rows, fitted to `table`, for up to `count` readers. One reader gets them in order.
pub fn read_slices(slices: Vec<Slice>, table: &Arc<TableDef>, reading: &Arc<Reading>, count: usize) -> Vec<Batches> {
    // More readers would only split a small input's commit into more parts.
    const MIN_BYTES_EACH: u64 = 1 << 18;
    let count = count.min((slices.iter().map(|slice| slice.bytes).sum::<u64>() / MIN_BYTES_EACH + 1) as usize);
    let in_order = |slices: Vec<Slice>| {
        let (table, reading) = (Arc::clone(table), Arc::clone(reading));
        let join = |mut left: Slice, right: Slice| match (&mut left.row_groups, &right.row_groups) {
            (Some(first), Some(next)) if first.end == next.start && left.file.name == right.file.name => {
                first.end = next.end;
                Ok(left)
            }
            _ => Err((left, right)),
        };
        let read = move |slice: Slice| {
            let fitter = Fitter::new(&table, slice.file.folder_values(), &reading);
            jobs(chunks_of(&slice.file, Some(&slice), &reading), fitter, &slice.file.name)
        };
        stream::iter(slices.into_iter().coalesce(join).collect_vec()).flat_map(read).boxed()
    };
    let mut readers: Vec<Vec<Batches>> = (0..count).map(|_| Vec::new()).collect();
    for (is_parquet, alike) in &slices.into_iter().chunk_by(|slice| slice.row_groups.is_some()) {
        // Neighbouring row groups stay together, so that each reader meets few of a view's groups.
        let shares = match is_parquet {
            true => {
                let shares = exec::shares(alike.map(|slice| (slice.clone(), slice.bytes)).collect(), count);
                shares.into_iter().map(|share| in_order(share).map(|job| job()).boxed()).collect()
            }
            false => shared(in_order(alike.collect()), count),
        };
        readers.iter_mut().zip(shares).for_each(|(reader, share)| reader.push(share));
    }
    readers
        .into_iter()
        .filter(|shares| !shares.is_empty())
        .map(|shares| stream::iter(shares).flatten().boxed())
        .collect()
}

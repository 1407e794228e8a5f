//! Reading blocks. Every byte passes its checksum here before Parquet sees it.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use itertools::Itertools;
use parquet::DecodeResult;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReader};
use parquet::arrow::push_decoder::ParquetPushDecoderBuilder;
use parquet::file::metadata::ParquetMetaDataReader;

use super::decode::{ChunkPages, is_ours};
use super::lazy::{LazyBatch, LazyBatches, LazyColumn};
use super::prune::ColumnBounds;
use super::window::{Source, Window};
use super::{Block, CHECKSUM_SPAN, CHECKSUMS_KEY, DataFile, FORMAT_KEY, KEY_INDEX, NANS_KEY};
use crate::arrays::{HashIndex, retype, retype_batch};
use crate::error::{Error, ErrorKind, Result};
use crate::storage::layout::check_format;
use crate::storage::resident::read_after;

pub struct Footer {
    pub metadata: ArrowReaderMetadata,
    checksums: Vec<u8>,
    /// Row groups and columns.
    pub nans: HashSet<(usize, usize)>,
    /// For each column, decoded on first use.
    pub bounds: Vec<OnceLock<Option<ColumnBounds>>>,
}

impl DataFile {
    fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        Error::damaged(self.files.store().describe(&self.name()), problem)
    }

    async fn fetch(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let store = self.files.store();
        match store.read_ranges(&self.name(), ranges).await {
            Ok(Some(parts)) => Ok(parts),
            Ok(None) if self.files.read_only && store.is_remote() => Err(Error::new(
                ErrorKind::Conflict,
                format!("{} was replaced while this statement was reading; run it again", store.describe(&self.name())),
            )),
            Ok(None) => Err(self.damaged("it is missing")),
            Err(error) => match store.head(&self.name()).await {
                Ok(Some(object)) if object.size != self.info.size => {
                    Err(self.damaged(format!("it has {} bytes, not {}", object.size, self.info.size)))
                }
                _ => Err(error),
            },
        }
    }

    pub(super) async fn footer(&self) -> Result<&Footer> {
        let load = || async {
            self.parse_footer(&self.fetch(std::slice::from_ref(&(self.info.footer_start..self.info.size))).await?[0])
        };
        self.footer.get_or_try_init(load).await
    }

    fn parse_footer(&self, bytes: &[u8]) -> Result<Footer> {
        if crc32fast::hash(bytes) != self.info.footer_checksum {
            return Err(self.damaged("the footer's checksum does not match"));
        }
        // The last 8 bytes are Parquet's length and magic number.
        let metadata = ParquetMetaDataReader::decode_metadata(&bytes[..bytes.len() - 8])?;
        let entries = metadata.file_metadata().key_value_metadata().into_iter().flatten();
        let entry = |key: &str| {
            entries.clone().find(|entry| entry.key == key).and_then(|entry| entry.value.as_deref()).unwrap_or_default()
        };
        check_format(entry(FORMAT_KEY).parse().map_err(|error| self.damaged(error))?, &self.name())?;
        let checksums = hex::decode(entry(CHECKSUMS_KEY)).map_err(|error| self.damaged(error))?;
        let pair = |text: &str| {
            text.split_once(':').and_then(|(row_group, column)| Some((row_group.parse().ok()?, column.parse().ok()?)))
        };
        let nans = entry(NANS_KEY).split(' ').filter_map(pair).collect();
        let metadata = ArrowReaderMetadata::try_new(Arc::new(metadata), Default::default())?;
        Ok(Footer {
            bounds: metadata.schema().fields().iter().map(|_| OnceLock::new()).collect(),
            metadata,
            checksums,
            nans,
        })
    }

    /// Checks bytes that start at a span's boundary and should reach `range.end`.
    fn verify(&self, footer: &Footer, range: &Range<u64>, bytes: &[u8]) -> Result<()> {
        if bytes.len() as u64 != range.end - range.start {
            return Err(self.damaged("it is cut short"));
        }
        for (span, bytes) in (range.start as usize / CHECKSUM_SPAN..).zip(bytes.chunks(CHECKSUM_SPAN)) {
            if footer.checksums.get(4 * span..4 * span + 4) != Some(&crc32fast::hash(bytes).to_le_bytes()) {
                return Err(self.damaged(format!("the checksum at byte {} does not match", span * CHECKSUM_SPAN)));
            }
        }
        Ok(())
    }

    /// The checksum spans that hold a range.
    fn spans_of(&self, range: &Range<u64>) -> Range<u64> {
        let span = CHECKSUM_SPAN as u64;
        range.start / span * span..range.end.next_multiple_of(span).min(self.info.footer_start)
    }

    fn open_resident(&self, ranges: &[Range<u64>]) -> Option<File> {
        self.files.store().local()?.open_resident(&self.name(), ranges)
    }

    /// `before`, and then the spans that hold `range`, which starts with one. The footer must have been read.
    pub(super) fn read_on(&self, open: &File, before: &[u8], range: Range<u64>) -> Result<Bytes> {
        let footer = self.footer.get().ok_or_else(|| Error::internal("a block was read before its footer"))?;
        let spans = self.spans_of(&range);
        let bytes = read_after(before, open, &spans).map_err(|error| match error.kind() {
            std::io::ErrorKind::UnexpectedEof => self.damaged("it is cut short"),
            _ => Error::new(ErrorKind::Storage, format!("{}: {error}", self.files.store().describe(&self.name()))),
        })?;
        self.verify(footer, &spans, &bytes[before.len()..]).map(|()| bytes.into())
    }

    async fn read_verified(&self, resident: Option<&File>, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let footer = self.footer().await?;
        let mut widened = ranges.iter().map(|range| self.spans_of(range)).collect_vec();
        widened.sort_by_key(|range| range.start);
        widened.dedup_by(|next, previous| {
            (next.start <= previous.end).then(|| previous.end = previous.end.max(next.end)).is_some()
        });
        let fetched: Vec<Bytes> = match resident {
            Some(open) => widened.iter().map(|range| self.read_on(open, &[], range.clone())).try_collect()?,
            None => {
                let fetched = self.fetch(&widened).await?;
                widened.iter().zip(&fetched).try_for_each(|(range, bytes)| self.verify(footer, range, bytes))?;
                fetched
            }
        };
        let cut = |range: &Range<u64>| {
            let holder = widened.partition_point(|wide| wide.start <= range.start) - 1;
            fetched[holder]
                .slice((range.start - widened[holder].start) as usize..(range.end - widened[holder].start) as usize)
        };
        Ok(ranges.iter().map(cut).collect())
    }

    async fn windows(self: &Arc<Self>, chunks: Vec<Range<u64>>) -> Result<Vec<Window>> {
        let (resident, firsts) = (self.open_resident(&chunks), chunks.iter().map(Window::first_of).collect_vec());
        let may_stay_open = resident.is_some() && firsts != chunks;
        let permit = may_stay_open.then(|| Arc::clone(&self.files.descriptors).try_acquire_owned().ok()).flatten();
        let firsts = self.read_verified(resident.as_ref(), if permit.is_some() { &firsts } else { &chunks }).await?;
        let source =
            resident.zip(permit).map(|(open, _permit)| Arc::new(Source { file: Arc::clone(self), open, _permit }));
        Ok(chunks.into_iter().zip(firsts).map(|(chunk, first)| Window::new(chunk, first, source.clone())).collect())
    }

    /// The whole file from the store, verified.
    pub(in crate::storage) async fn read_whole(&self) -> Result<Bytes> {
        let bytes = self.fetch(std::slice::from_ref(&(0..self.info.size))).await?.remove(0);
        let (data, footer) =
            bytes.split_at_checked(self.info.footer_start as usize).ok_or_else(|| self.damaged("it is cut short"))?;
        self.verify(&self.parse_footer(footer)?, &(0..self.info.footer_start), data)?;
        Ok(bytes)
    }
}

/// Fetches one row group of any Parquet file and returns its decoder; `None` if it has no rows.
pub async fn read_row_group<F: Future<Output = Result<Vec<Bytes>>>>(
    metadata: ArrowReaderMetadata,
    row_group: usize,
    columns: ProjectionMask,
    batch_rows: usize,
    fetch: impl Fn(Vec<Range<u64>>) -> F,
) -> Result<Option<ParquetRecordBatchReader>> {
    let builder = ParquetPushDecoderBuilder::new_with_metadata(metadata).with_row_groups(vec![row_group]);
    let mut decoder = builder.with_projection(columns).with_batch_size(batch_rows).build()?;
    loop {
        match decoder.try_next_reader()? {
            DecodeResult::Data(reader) => return Ok(Some(reader)),
            DecodeResult::NeedsData(ranges) => decoder.push_ranges(ranges.clone(), fetch(ranges).await?)?,
            DecodeResult::Finished => return Ok(None),
        }
    }
}

impl Block {
    /// Reads ascending `columns` as they are stored. Batches have about `batch_rows`, or those of a page.
    pub async fn scan(&self, columns: &[usize], batch_rows: usize) -> Result<LazyBatches> {
        let metadata = &self.file.footer().await?.metadata;
        let (leaves, group) = (metadata.parquet_schema(), metadata.metadata().row_group(self.row_group));
        let schema = Arc::new(metadata.schema().project(columns)?);
        let first_leaf =
            |column: &usize| (*column..leaves.num_columns()).find(|leaf| leaves.get_column_root_idx(*leaf) == *column);
        let chunks = columns.iter().filter_map(first_leaf).map(|leaf| group.column(leaf)).zip(schema.fields());
        let (ours, others): (Vec<_>, Vec<_>) =
            chunks.enumerate().partition(|(_, (chunk, field))| is_ours(chunk, field.data_type()));
        let by_crate = async |batch_rows| {
            let mask = ProjectionMask::roots(leaves, others.iter().map(|(at, _)| columns[*at]));
            let fetch = |ranges: Vec<Range<u64>>| async move {
                self.file.read_verified(self.file.open_resident(&ranges).as_ref(), &ranges).await
            };
            let reader = read_row_group(metadata.clone(), self.row_group, mask, batch_rows, fetch).await?;
            reader.ok_or_else(|| self.file.damaged("a row group is empty"))
        };
        if ours.is_empty() {
            return Ok(Box::new(
                by_crate(batch_rows).await?.map(move |batch| Ok(retype_batch(&batch?, &schema)?.into())),
            ));
        }
        // The other columns are decoded whole, and cut where ours have their pages.
        let mut whole: Vec<Option<ArrayRef>> = vec![None; columns.len()];
        if !others.is_empty() {
            for batch in by_crate(group.num_rows() as usize).await? {
                others.iter().zip(batch?.columns()).for_each(|((at, _), values)| whole[*at] = Some(Arc::clone(values)));
            }
        }
        let ranges = ours.iter().map(|(_, (chunk, _))| chunk.byte_range()).map(|(start, length)| start..start + length);
        let windows = self.file.windows(ranges.collect()).await?;
        let decoders = ours
            .iter()
            .zip(windows)
            .map(|((_, (chunk, field)), bytes)| ChunkPages::new(chunk, bytes, field.data_type()));
        let (mut decoders, mut start): (Vec<_>, _) = (decoders.try_collect()?, 0);
        let schema = Arc::clone(&schema);
        Ok(Box::new(std::iter::from_fn(move || {
            let pages: Result<Vec<_>> = decoders.iter_mut().map(Iterator::next).collect::<Option<_>>()?;
            Some(pages.map(|pages| {
                let (rows, mut pages) = (pages[0].rows(), pages.into_iter().map(LazyColumn::Encoded));
                let column = |whole: &Option<ArrayRef>| {
                    whole.as_ref().map(|it| it.slice(start, rows).into()).or_else(|| pages.next())
                };
                let columns = whole.iter().filter_map(column).collect();
                start += rows;
                LazyBatch { schema: Arc::clone(&schema), rows, columns }
            }))
        })))
    }

    /// The columns that its file has.
    pub async fn schema(&self) -> Result<&SchemaRef> {
        Ok(self.file.footer().await?.metadata.schema())
    }

    /// The index of the block's primary keys, from the cache or else from `build`.
    pub async fn key_index(&self, build: impl Future<Output = Result<HashIndex>>) -> Result<HashIndex> {
        let (files, key) = (&self.file.files, (self.file.info.id, self.row_group, KEY_INDEX));
        if let Some(entries) = files.cache.get(&key) {
            return Ok(HashIndex(entries.as_primitive().clone()));
        }
        build.await.inspect(|index| files.remember(key, &(Arc::new(index.0.clone()) as ArrayRef)))
    }

    /// Reads ascending `columns` of the whole block through the cache, adding to it if `keep`.
    pub async fn load(&self, columns: &[usize], schema: &SchemaRef, keep: bool) -> Result<RecordBatch> {
        let (files, key) = (&self.file.files, |column: usize| (self.file.info.id, self.row_group, column));
        let mut arrays: Vec<Option<ArrayRef>> = columns.iter().map(|&column| files.cache.get(&key(column))).collect();
        let absent: Vec<usize> =
            columns.iter().zip(&arrays).filter(|(_, array)| array.is_none()).map(|(column, _)| *column).collect();
        if !absent.is_empty() {
            let rows = self.file.footer().await?.metadata.metadata().row_group(self.row_group).num_rows();
            let pages: Vec<_> = self.scan(&absent, rows as usize).await?.map(|page| page?.decode()).try_collect()?;
            let batch = concat_batches(
                pages.first().ok_or_else(|| self.file.damaged("a row group is empty"))?.schema_ref(),
                &pages,
            )?;
            for ((slot, column), array) in
                arrays.iter_mut().filter(|array| array.is_none()).zip(absent).zip(batch.columns())
            {
                if keep {
                    files.remember(key(column), array);
                }
                *slot = Some(Arc::clone(array));
            }
        }
        let arrays =
            arrays.iter().flatten().zip(schema.fields()).map(|(array, field)| retype(array, field.data_type()));
        Ok(RecordBatch::try_new(Arc::clone(schema), arrays.collect::<Result<_, _>>()?)?)
    }
}

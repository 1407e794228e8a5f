//! One data file being built, a block at a time.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{Float32Type, Float64Type, SchemaRef};
use itertools::Itertools;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowRowGroupWriterFactory, compute_leaves};
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::writer::SerializedFileWriter;
use uuid::Uuid;

use super::sink::{Sink, Upload};
use super::{CHECKSUMS_KEY, DataFile, FORMAT_KEY, Files, NANS_KEY, chunk, encoding};
use crate::arrays::float_bounds;
use crate::error::Result;
use crate::storage::layout::FORMAT_VERSION;

pub struct FileBuilder {
    pub id: Uuid,
    schema: SchemaRef,
    parquet: SerializedFileWriter<Sink>,
    columns: ArrowRowGroupWriterFactory,
    /// Whether to leave every column to the parquet crate, which compresses.
    smallest: bool,
    nans: Vec<String>,
}

impl FileBuilder {
    /// Encodings are chosen from `sample`, which has the file's schema.
    pub fn new(files: &Arc<Files>, sample: &RecordBatch, smallest: bool) -> Result<Self> {
        let (id, properties) = (files.new_id(), encoding::properties(sample, smallest)?);
        let writer = ArrowWriter::try_new(Sink::new(files, id), sample.schema(), Some(properties))?;
        let (parquet, columns) = writer.into_serialized_writer()?;
        Ok(Self { id, schema: sample.schema(), parquet, columns, smallest, nans: Vec::new() })
    }

    pub fn blocks(&self) -> usize {
        self.parquet.flushed_row_groups().len()
    }

    pub fn bytes(&self) -> usize {
        self.parquet.bytes_written()
    }

    pub fn add_block(&mut self, batches: &[RecordBatch]) -> Result<()> {
        let (block, leaves, properties) =
            (self.blocks(), self.parquet.schema_descr().clone(), Arc::clone(self.parquet.properties()));
        let mut writers =
            leaves.columns().iter().zip(self.columns.create_column_writers(block)?).enumerate().peekable();
        let mut row_group = self.parquet.next_row_group()?;
        for (column, field) in self.schema.fields().iter().enumerate() {
            let arrays = batches.iter().map(|batch| batch.column(column)).collect_vec();
            self.nans.extend(arrays.iter().any(|array| holds_nan(array)).then(|| format!("{block}:{column}")));
            let own = writers.peeking_take_while(|(leaf, _)| leaves.get_column_root_idx(*leaf) == column);
            let (descriptions, mut writers): (Vec<_>, Vec<_>) = own.map(|(_, leaf)| leaf).unzip();
            if let ([flat], false) = (&descriptions[..], self.smallest)
                && let Some((bytes, close)) = chunk::encode(flat, &arrays, properties.dictionary_enabled(flat.path()))?
            {
                row_group.append_column(&bytes, close)?;
                continue;
            }
            for array in arrays {
                writers
                    .iter_mut()
                    .zip(compute_leaves(field, array)?)
                    .try_for_each(|(writer, leaf)| writer.write(&leaf))?;
            }
            writers.into_iter().try_for_each(|writer| writer.close()?.append_to_row_group(&mut row_group))?;
        }
        row_group.close()?;
        Ok(())
    }

    pub fn finish(mut self) -> Result<(Arc<DataFile>, Upload)> {
        self.parquet.flush().map_err(ParquetError::from)?;
        let checksums = hex::encode(self.parquet.inner_mut().begin_footer());
        for (key, value) in
            [(FORMAT_KEY, FORMAT_VERSION.to_string()), (CHECKSUMS_KEY, checksums), (NANS_KEY, self.nans.join(" "))]
        {
            self.parquet.append_key_value_metadata(KeyValue::new(key.to_owned(), value));
        }
        Ok(self.parquet.into_inner()?.finish())
    }
}

fn holds_nan(column: &ArrayRef) -> bool {
    column.as_primitive_opt::<Float64Type>().is_some_and(|values| float_bounds([&values.values()[..]]).has_nan)
        || column
            .as_primitive_opt::<Float32Type>()
            .is_some_and(|values| values.values().iter().fold(false, |any, value| any | value.is_nan()))
}

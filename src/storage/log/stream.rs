//! Writing Arrow IPC streams. A small commit's schemas take as long to encode as its rows, so they are kept.

use std::sync::LazyLock;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, SchemaRef};
use arrow::ipc::MetadataVersion;
use arrow::ipc::writer::{
    DictionaryTracker, IpcDataGenerator, IpcWriteContext, IpcWriteOptions, StreamWriter, write_message,
};
use bytes::Bytes;
use quick_cache::sync::Cache;

use crate::error::{Error, Result};

const END_OF_STREAM: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

/// Each schema's message, and how many dictionaries it numbers.
static HEADERS: LazyLock<Cache<SchemaRef, (Bytes, usize)>> = LazyLock::new(|| Cache::new(256));

/// Streams, one after another.
#[derive(Default)]
pub struct Streams {
    pub bytes: Vec<u8>,
    context: IpcWriteContext,
}

impl Streams {
    pub fn add<'a>(&mut self, schema: &SchemaRef, batches: impl Iterator<Item = &'a RecordBatch>) -> Result<()> {
        let (generator, options) = (IpcDataGenerator {}, IpcWriteOptions::try_new(8, false, MetadataVersion::V5)?);
        let (header, dictionaries) = HEADERS.get_or_insert_with(schema, || {
            let header = StreamWriter::try_new_with_options(Vec::new(), schema, options.clone())?.get_ref().clone();
            let is_dictionary = |field: &&Field| matches!(field.data_type(), DataType::Dictionary(..));
            Ok::<_, Error>((header.into(), schema.flattened_fields().into_iter().filter(is_dictionary).count()))
        })?;
        let mut tracker = DictionaryTracker::new(false);
        for _ in 0..dictionaries {
            tracker.next_dict_id();
        }
        self.bytes.extend_from_slice(&header);
        for batch in batches {
            let (dictionaries, rows) = generator.encode(batch, &mut tracker, &options, &mut self.context)?;
            for message in dictionaries.into_iter().chain([rows]) {
                write_message(&mut self.bytes, message, &options)?;
            }
        }
        self.bytes.extend_from_slice(&END_OF_STREAM);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, DictionaryArray, Int64Array, StringViewArray};
    use arrow::datatypes::Int8Type;

    use super::*;

    #[test]
    fn the_bytes_are_those_of_arrows_own_writer() {
        let batch = |text: &str| {
            let columns: [(&str, ArrayRef); 3] = [
                ("i", Arc::new(Int64Array::from(vec![Some(1), None]))),
                ("s", Arc::new(StringViewArray::from(vec![text, "long enough for a buffer"]))),
                ("d", Arc::new(DictionaryArray::<Int8Type>::from_iter([text, text]))),
            ];
            RecordBatch::try_from_iter(columns).unwrap()
        };
        let (batches, mut streams, mut expected) = ([batch("a"), batch("b")], Streams::default(), Vec::new());
        for _ in 0..2 {
            streams.add(batches[0].schema_ref(), batches.iter()).unwrap();
            let options = IpcWriteOptions::try_new(8, false, MetadataVersion::V5).unwrap();
            let mut writer = StreamWriter::try_new_with_options(&mut expected, &batches[0].schema(), options).unwrap();
            batches.iter().for_each(|batch| writer.write(batch).unwrap());
            writer.finish().unwrap();
        }
        assert_eq!(streams.bytes, expected);
    }
}

//! Arrow values in JSON, as hexadecimal IPC, whose specification outlives any release of the arrow crate.

use std::io::Cursor;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

fn encode(schema: &Schema, batch: Option<&RecordBatch>) -> Result<String, ArrowError> {
    let mut stream = StreamWriter::try_new(Vec::new(), schema)?;
    batch.map(|batch| stream.write(batch)).transpose()?;
    stream.into_inner().map(hex::encode)
}

fn decode<E: de::Error>(text: String) -> Result<StreamReader<Cursor<Vec<u8>>>, E> {
    StreamReader::try_new(Cursor::new(hex::decode(text).map_err(E::custom)?), None).map_err(E::custom)
}

pub mod schema {
    use arrow::datatypes::SchemaRef;

    use super::*;

    pub fn serialize<S: Serializer>(schema: &SchemaRef, serializer: S) -> Result<S::Ok, S::Error> {
        encode(schema, None).map_err(ser::Error::custom)?.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SchemaRef, D::Error> {
        Ok(decode(String::deserialize(deserializer)?)?.schema())
    }
}

pub mod value {
    use arrow::array::ArrayRef;

    use super::*;

    pub fn serialize<S: Serializer>(value: &Option<ArrayRef>, serializer: S) -> Result<S::Ok, S::Error> {
        let encoded = value.clone().map(|value| {
            let batch = RecordBatch::try_from_iter([("value", value)])?;
            encode(batch.schema_ref(), Some(&batch))
        });
        encoded.transpose().map_err(ser::Error::custom)?.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<ArrayRef>, D::Error> {
        let stream = Option::<String>::deserialize(deserializer)?.map(decode).transpose()?;
        let batch = stream.and_then(|mut stream| stream.next()).transpose().map_err(de::Error::custom)?;
        Ok(batch.and_then(|batch| batch.columns().first().cloned()))
    }
}

//! Reading the formats that must be read from start to end, on a thread that may block.

use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::ipc::reader::{FileReader, StreamReader};
use bytes::Bytes;
use encoding_rs_io::DecodeReaderBytesBuilder;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::{GetResultPayload, ObjectStoreExt};
use tokio_util::io::SyncIoBridge;

use super::lines::Lines;
use super::options::Compression;
use super::{Chunk, Chunks, Format, Reading, Rows, SourceFile, csv, json};
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::progress::Meter;

const CHUNKS_AHEAD: usize = 4;

/// Bytes to load, as they come.
pub type ByteStream = BoxStream<'static, std::io::Result<Bytes>>;

/// Takes each chunk in turn. It fails once nobody wants them.
pub(super) type Emit<'a> = &'a mut dyn FnMut(Chunk) -> Result<()>;

struct Source {
    bytes: Box<dyn Read + Send>,
    format: Format,
    compression: Compression,
    /// Whether to pass on what has come without waiting for a full chunk.
    is_live: bool,
}

fn blocking(bytes: ByteStream) -> Box<dyn Read + Send> {
    Box::new(SyncIoBridge::new(tokio_util::io::StreamReader::new(bytes)))
}

pub(super) fn chunks_of_file(file: SourceFile, reading: Arc<Reading>) -> Chunks {
    let open = async move {
        let (store, path) = file.object(reading.state.runtime_env())?;
        let bytes: Box<dyn Read + Send> = match store.get(&path).await?.payload {
            GetResultPayload::File(local, _) => Box::new(local),
            GetResultPayload::Stream(remote) => {
                blocking(remote.map_err(|error| std::io::Error::other(Error::from(error))).boxed())
            }
        };
        let (format, compression) = (file.format(&reading.options), file.compression(&reading.options));
        Ok::<_, Error>(Source { bytes, format, compression, is_live: false }.spawn(reading))
    };
    stream::once(open).try_flatten().boxed()
}

/// A stream is CSV unless the options say otherwise.
pub fn chunks_of_stream(bytes: ByteStream, is_live: bool, reading: Arc<Reading>) -> Chunks {
    let (format, compression) =
        (reading.options.format.unwrap_or(Format::Csv), reading.options.compression.unwrap_or(Compression::None));
    Source { bytes: blocking(bytes), format, compression, is_live }.spawn(reading)
}

struct Metered(Box<dyn Read + Send>, Arc<Meter>);

impl Read for Metered {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer).inspect(|bytes| self.1.advance(*bytes as u64, 0))
    }
}

impl Source {
    fn spawn(self, reading: Arc<Reading>) -> Chunks {
        let (sender, mut receiver) = tokio::sync::mpsc::channel(CHUNKS_AHEAD);
        let unwanted = |_| Error::new(ErrorKind::Closed, "the load has ended");
        let reader = tokio::task::spawn_blocking(move || {
            self.read(&reading, &mut |chunk| sender.blocking_send(chunk).map_err(unwanted))
        });
        // The chunks end in the same way if the reader fails, so its own outcome comes last.
        let outcome = stream::once(async { reader.await.map_err(Error::invalid).flatten().err().map(Err) });
        stream::poll_fn(move |task| receiver.poll_recv(task))
            .map(Ok)
            .chain(outcome.filter_map(std::future::ready))
            .boxed()
    }

    fn read(self, reading: &Arc<Reading>, emit: Emit) -> Result<()> {
        let stored = Metered(self.bytes, Arc::clone(&reading.meter));
        let bytes: Box<dyn Read> = match self.compression {
            Compression::None => Box::new(stored),
            Compression::Gzip => Box::new(flate2::read::MultiGzDecoder::new(stored)),
            Compression::Zstd => Box::new(zstd::Decoder::new(stored)?),
        };
        let lines = |bytes| {
            let mut decoder = DecodeReaderBytesBuilder::new();
            decoder.encoding(reading.options.encoding()).bom_override(true).utf8_passthru(true).strip_bom(true);
            Lines::new(Box::new(decoder.build(bytes)), self.is_live, reading.options.skip)
        };
        match self.format {
            Format::Parquet => refuse!("Parquet can't be read from a pipe or a compressed file; name the file itself"),
            Format::Arrow => read_arrow(BufReader::new(bytes), emit),
            Format::Json => json::read(lines(bytes)?, reading, emit),
            Format::Csv | Format::Tsv | Format::Text => csv::read(lines(bytes)?, self.format, reading, emit),
        }
    }
}

fn emit_batches(reader: impl RecordBatchReader, emit: Emit) -> Result<()> {
    let mut offset = 0;
    emit(Rows::typed(RecordBatch::new_empty(reader.schema()), 0).into())?;
    for batch in reader {
        let rows = Rows::typed(batch?, offset);
        offset += rows.batch.num_rows() as u64;
        emit(rows.into())?;
    }
    Ok(())
}

fn read_arrow(mut bytes: impl BufRead, emit: Emit) -> Result<()> {
    // The file format is read from its end, and the bytes may come from a pipe or a decompressor.
    if bytes.fill_buf()?.starts_with(b"ARROW1") {
        let mut copy = tempfile::tempfile()?;
        std::io::copy(&mut bytes, &mut copy)?;
        let unreadable = |error| Error::invalid(format!("the Arrow data is cut off or damaged ({error})"));
        return emit_batches(FileReader::try_new_buffered(copy, None).map_err(unreadable)?, emit);
    }
    emit_batches(StreamReader::try_new(&mut bytes, None)?, emit)?;
    if !bytes.fill_buf()?.is_empty() {
        refuse!("something else follows the Arrow data");
    }
    Ok(())
}

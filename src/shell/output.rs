//! Printing rows to standard output.

use std::borrow::Cow;
use std::fmt::Write as _;
use std::io::{BufWriter, Write};
use std::sync::Arc;

use futures::TryStreamExt;
use runfold::arrow::array::RecordBatch;
use runfold::arrow::json::WriterBuilder;
use runfold::arrow::json::writer::{JsonArray, JsonFormat, LineDelimited};
use runfold::arrow::util::display::{ArrayFormatter, FormatOptions};
use runfold::datafusion::physical_plan::SendableRecordBatchStream;
use runfold::datafusion::physical_plan::stream::RecordBatchStreamAdapter;

use crate::Result;
use crate::calendar::check_times;
use crate::non_finite::NonFinite;
use crate::table::{Room, Table};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Tsv,
    Json,
    Ndjson,
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Keeps stored text from acting as terminal commands.
pub fn escape_controls(text: &str) -> Cow<'_, str> {
    let is_command = |character: char| character.is_control() && character != '\n';
    if !text.contains(is_command) {
        return text.into();
    }
    text.chars()
        .map(|character| if is_command(character) { character.escape_default().to_string() } else { character.into() })
        .collect()
}

async fn next(batches: &mut SendableRecordBatchStream) -> Result<Option<RecordBatch>> {
    Ok(batches.try_next().await.map_err(runfold::Error::from)?)
}

/// A result of one batch.
pub fn stream_of(batch: RecordBatch) -> SendableRecordBatchStream {
    Box::pin(RecordBatchStreamAdapter::new(batch.schema(), futures::stream::iter([Ok(batch)])))
}

/// Prints a query's rows and returns how many there were. A query that fails at once prints nothing.
pub async fn print(batches: SendableRecordBatchStream, format: Format, room: Room) -> Result<u64> {
    let mut out = BufWriter::with_capacity(1 << 16, std::io::stdout());
    let rows = match format {
        Format::Table => table(batches, room, &mut out).await?,
        Format::Csv => separated(batches, ',', &mut out).await?,
        Format::Tsv => separated(batches, '\t', &mut out).await?,
        Format::Json => {
            json::<JsonArray>(batches, &mut out).await.and_then(|rows| Ok(writeln!(out).map(|()| rows)?))?
        }
        Format::Ndjson => json::<LineDelimited>(batches, &mut out).await?,
    };
    out.flush()?;
    Ok(rows)
}

async fn table(mut batches: SendableRecordBatchStream, room: Room, out: &mut impl Write) -> Result<u64> {
    let (mut table, mut rows) = (Table::new(&batches.schema(), room), 0);
    while let Some(batch) = next(&mut batches).await? {
        table.add(&batch, out)?;
        rows += batch.num_rows() as u64;
    }
    table.finish(out).map(|()| rows)
}

/// Arrow's CSV writer can't tell NULL from empty text, nor write lists. Here NULL is an empty field, and empty text is `""`.
async fn separated(mut batches: SendableRecordBatchStream, separator: char, out: &mut impl Write) -> Result<u64> {
    let push_field =
        |line: &mut String, text: &str| match text.is_empty() || text.contains([separator, '"', '\n', '\r']) {
            true => line.extend(["\"", &text.replace('"', "\"\""), "\""]),
            false => line.push_str(text),
        };
    let (mut lines, mut cell, mut rows) = (String::new(), String::new(), 0);
    for (at, field) in batches.schema().fields().iter().enumerate() {
        lines.extend((at > 0).then_some(separator));
        push_field(&mut lines, field.name());
    }
    lines.push('\n');
    while let Some(batch) = next(&mut batches).await? {
        let options = FormatOptions::new().with_display_error(false);
        let columns = batch
            .columns()
            .iter()
            .map(|column| Ok((ArrayFormatter::try_new(column, &options)?, column.logical_nulls())))
            .collect::<Result<Vec<_>>>()?;
        for row in 0..batch.num_rows() {
            for (at, (formatter, nulls)) in columns.iter().enumerate() {
                lines.extend((at > 0).then_some(separator));
                if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                    cell.clear();
                    formatter.value(row).write(&mut cell)?;
                    push_field(&mut lines, &cell);
                }
            }
            lines.write_char('\n')?;
        }
        rows += batch.num_rows() as u64;
        out.write_all(std::mem::take(&mut lines).as_bytes())?;
    }
    out.write_all(lines.as_bytes())?;
    Ok(rows)
}

async fn json<F: JsonFormat>(mut batches: SendableRecordBatchStream, out: &mut impl Write) -> Result<u64> {
    let (mut writer, mut rows) = (
        WriterBuilder::new()
            .with_explicit_nulls(true)
            .with_encoder_factory(Arc::new(NonFinite))
            .build::<_, F>(Vec::new()),
        0,
    );
    while let Some(batch) = next(&mut batches).await? {
        batch.columns().iter().try_for_each(check_times)?;
        writer.write(&batch)?;
        rows += batch.num_rows() as u64;
        out.write_all(&std::mem::take(writer.get_mut()))?;
    }
    writer.finish()?;
    out.write_all(&writer.into_inner())?;
    Ok(rows)
}

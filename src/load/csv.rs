//! CSV, TSV and PostgreSQL's `COPY` text, as columns of text.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field as Column, Schema, SchemaRef};
use csv_core::{ReadFieldResult, ReaderBuilder};
use itertools::Itertools;
use memchr::memchr;

use super::lines::{Lines, Stretch};
use super::options::option;
use super::sequential::Emit;
use super::text_column::TextColumn;
use super::{Chunk, Format, Reading, Rows, Spelling};
use crate::arrays::{batch_of, find_all};
use crate::catalog::MAX_COLUMNS;
use crate::error::{Error, Result, refuse};

const DELIMITERS: &[u8] = b",;\t|";
const SAMPLE_BYTES: usize = 1 << 14;

/// Where a field is, with any quotes.
#[derive(Clone, Copy)]
struct Field {
    start: u32,
    end: u32,
    ends_row: bool,
}

#[derive(Clone, Copy)]
struct Dialect {
    delimiter: u8,
    quote: Option<u8>,
    has_escapes: bool,
}

impl Dialect {
    fn has_quotes(self, text: &[u8]) -> bool {
        self.quote.is_some_and(|quote| memchr(quote, text).is_some())
    }

    /// The fields of the rows that end within `text`.
    fn split(self, text: &[u8]) -> Vec<Field> {
        let (mut fields, mut start) = (Vec::with_capacity(text.len() / 4), 0);
        let field = |start: usize, end: usize| Field {
            start: start as u32,
            end: end as u32,
            ends_row: text[end] != self.delimiter,
        };
        let is_second_of_crlf = |end: usize| text[end] == b'\n' && text[..end].ends_with(b"\r");
        if !self.has_quotes(text) {
            let is_escaped = |end: usize| text[..end].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1;
            for (at, mut found) in (0..).step_by(64).zip(find_all([self.delimiter, b'\n', b'\r'], text)) {
                while found != 0 {
                    let end = at + found.trailing_zeros() as usize;
                    found &= found - 1;
                    if self.has_escapes && is_escaped(end) {
                        continue;
                    }
                    if !is_second_of_crlf(end) {
                        fields.push(field(start, end));
                    }
                    start = end + 1;
                }
            }
            return fields;
        }
        let mut reader = ReaderBuilder::new().delimiter(self.delimiter).quote(self.quote.unwrap_or(b'"')).build();
        let (mut at, mut unused) = (0, [0; 1024]);
        while at < text.len() {
            // The reader would pass over a blank line, which is a NULL in a table of one column.
            if at == start
                && matches!(text[at], b'\n' | b'\r')
                && fields.last().is_none_or(|last: &Field| last.ends_row)
            {
                fields.extend((!is_second_of_crlf(at)).then(|| field(at, at)));
                (at, start) = (at + 1, at + 1);
                continue;
            }
            let (result, read, _) = reader.read_field(&text[at..], &mut unused);
            at += read;
            if let ReadFieldResult::Field { .. } = result {
                fields.push(field(start, at - 1));
                start = at;
            }
        }
        fields.truncate(fields.iter().rposition(|field| field.ends_row).map_or(0, |last| last + 1));
        fields
    }

    /// A field's text, and whether it was in quotes.
    #[inline]
    fn unquote(self, raw: &str) -> Result<(Cow<'_, str>, bool)> {
        let Some(quote) = self.quote.filter(|quote| raw.as_bytes().first() == Some(quote)).map(char::from) else {
            return Ok((raw.into(), false));
        };
        let doubled = || String::from_iter([quote, quote]);
        match raw[1..].trim_end_matches(' ').strip_suffix(quote) {
            Some(inner) if !inner.contains(quote) => Ok((inner.into(), true)),
            Some(inner) if !inner.replace(&doubled(), "").contains(quote) => {
                Ok((inner.replace(&doubled(), &quote.to_string()).into(), true))
            }
            _ => refuse!(
                "the field {} goes on after its closing quote; if the delimiter is another, give {}, \
                 and if quotes are plain text, {}",
                super::values::shown(raw),
                option("delimiter", "';'"),
                option("quote", "none")
            ),
        }
    }
}

/// Undoes the backslash escapes of PostgreSQL's text format.
fn unescape(raw: &str) -> Result<String> {
    let (mut bytes, mut text) = (raw.bytes().peekable(), Vec::new());
    while let Some(byte) = bytes.next() {
        let escaped = if byte == b'\\' { bytes.next() } else { None };
        let mut number = |radix: u32, first: u32| {
            let digits = std::iter::from_fn(|| {
                bytes
                    .next_if(|byte| char::from(*byte).is_digit(radix))
                    .and_then(|byte| char::from(byte).to_digit(radix))
            });
            digits.take(2).fold(first, |value, digit| value * radix + digit) as u8
        };
        text.push(match escaped {
            None => byte,
            Some(b'b') => 8,
            Some(b't') => b'\t',
            Some(b'n') => b'\n',
            Some(b'v') => 11,
            Some(b'f') => 12,
            Some(b'r') => b'\r',
            Some(b'x') => number(16, 0),
            Some(digit @ b'0'..=b'7') => number(8, (digit - b'0').into()),
            Some(other) => other,
        });
    }
    String::from_utf8(text).map_err(|_| Error::invalid("its escapes do not spell UTF-8 text"))
}

/// How one source's rows are laid out.
struct Layout {
    dialect: Dialect,
    /// For each field, whether the header names it. Spreadsheets save empty columns.
    is_named: Vec<bool>,
    schema: SchemaRef,
    trims: bool,
    /// Where the header is, if one gave the names.
    header: Option<String>,
    /// Its line, unless a row of data could well be the same.
    header_text: Option<String>,
    reading: Arc<Reading>,
}

fn title_hint() -> String {
    format!("if there are lines above the header, give their number with {}", option("skip", "1"))
}

pub fn read(mut lines: Lines, format: Format, reading: &Arc<Reading>, emit: Emit) -> Result<()> {
    let Some(layout) = Layout::read(&mut lines, format, reading)?.map(Arc::new) else { return check_finished(&lines) };
    let columns =
        Rows { spellings: layout.spellings(), ..Rows::typed(RecordBatch::new_empty(layout.schema.clone()), 0) };
    emit(columns.into())?;
    loop {
        // With no quotes every line is a row, so finding the fields can wait for another thread.
        let fields = layout.dialect.has_quotes(lines.whole()).then(|| layout.dialect.split(lines.whole()));
        let bytes = fields.as_deref().map_or(lines.whole().len(), |fields| length(fields, lines.whole()));
        if bytes > 0 {
            let (stretch, layout) = (lines.take(bytes), Arc::clone(&layout));
            emit(Chunk::new(bytes, move || {
                let fields = fields.unwrap_or_else(|| layout.dialect.split(&stretch.bytes));
                layout.rows(stretch, &fields)
            }))?;
        }
        if !lines.read_more()? {
            return check_finished(&lines);
        }
    }
}

/// The bytes of whole rows, with the last one's line break.
fn length(fields: &[Field], text: &[u8]) -> usize {
    fields.last().map_or(0, |last| last.end as usize + 1 + usize::from(text[last.end as usize..].starts_with(b"\r\n")))
}

fn check_finished(lines: &Lines) -> Result<()> {
    if !lines.whole().trim_ascii().is_empty() {
        refuse!(
            "line {}: a quote is never closed; if quotes are plain text, give {}",
            lines.line,
            option("quote", "none")
        );
    }
    Ok(())
}

impl Layout {
    /// Takes the header off `lines`. There is no layout if they hold no row.
    fn read(lines: &mut Lines, format: Format, reading: &Arc<Reading>) -> Result<Option<Self>> {
        let (options, has_escapes) = (&reading.options, format == Format::Text);
        let mut dialect = Dialect {
            delimiter: options.delimiter.unwrap_or(if format == Format::Csv { b',' } else { b'\t' }),
            quote: options.quote.unwrap_or((!has_escapes).then_some(b'"')),
            has_escapes,
        };
        let (mut names, mut header, mut trims) = (options.columns.clone(), None, options.trim);
        let mut header_text = None;
        let has_header = options.header.unwrap_or(!has_escapes);
        while header.is_none() && (has_header || names.is_empty()) {
            if options.delimiter.is_none() && format == Format::Csv && names.is_empty() {
                dialect.delimiter = delimiter_of(lines.whole(), options.decimal_comma);
            }
            let (text, fields) = (lines.whole(), dialect.split(lines.whole()));
            let is_blank =
                |field: &Field| matches!(text[field.start as usize..field.end as usize].trim_ascii(), b"" | b"\"\"");
            let Some(first) = fields.split_inclusive(|field| field.ends_row).find(|row| !row.iter().all(is_blank))
            else {
                let blank = length(&fields, text);
                lines.take(blank);
                if lines.read_more()? {
                    continue;
                }
                return Ok(None);
            };
            if first.len() > MAX_COLUMNS {
                refuse!("its first row has {} fields, and a table has at most {MAX_COLUMNS} columns", first.len());
            }
            if !has_header {
                names = (1..=first.len()).map(|number| format!("column{number}")).collect();
                break;
            }
            let stretch = lines.take(length(first, text));
            let (text, place) = (stretch.text()?, stretch.place(first[0].start as usize));
            if names.is_empty() {
                if text.trim_start().starts_with("{\"") {
                    refuse!("{place}: it is JSON, not a header; give {}", option("format", "json"));
                }
                let name = |field: &Field| {
                    Ok(dialect.unquote(text[field.start as usize..field.end as usize].trim())?.0.trim().to_owned())
                };
                names = first.iter().map(name).collect::<Result<_>>().map_err(|error| error.within(&place))?;
                check_header(&names, options.delimiter.is_some()).map_err(|error| error.within(&place))?;
                if let [start, .., end] = first {
                    header_text = Some(text[start.start as usize..end.end as usize].to_owned());
                }
                // Whoever typed "a, b" in the header means no space in the values either.
                trims |=
                    first.len() > 1 && first[1..].iter().all(|field| text[field.start as usize..].starts_with(' '));
            }
            header = Some(place);
        }
        let column = |name: &String| (!name.is_empty()).then(|| Column::new(name, DataType::LargeUtf8, true));
        Ok(Some(Self {
            dialect,
            is_named: names.iter().map(|name| !name.is_empty()).collect(),
            schema: Arc::new(Schema::new(names.iter().filter_map(column).collect_vec())),
            trims,
            header: header.filter(|_| options.columns.is_empty()),
            header_text,
            reading: Arc::clone(reading),
        }))
    }

    fn spellings(&self) -> Vec<Spelling> {
        vec![Spelling::default(); self.schema.fields().len()]
    }

    #[inline]
    fn value<'a>(&self, raw: &'a str) -> Result<Option<Cow<'a, str>>> {
        let options = &self.reading.options;
        if self.dialect.has_escapes {
            let is_null = if options.nulls.is_empty() { raw == "\\N" } else { options.is_null(raw) };
            let text = || Ok(if raw.contains('\\') { unescape(raw)?.into() } else { raw.into() });
            return (!is_null).then(text).transpose();
        }
        let (text, is_quoted) = self.dialect.unquote(if self.trims { raw.trim() } else { raw })?;
        Ok((is_quoted || !(text.is_empty() || options.is_null(&text))).then_some(text))
    }

    /// Whether a row is a blank line, or a spreadsheet's empty row.
    fn is_left_out(&self, row: &[Field], text: &str) -> bool {
        let raw = |field: &Field| &text[field.start as usize..field.end as usize];
        if self.reading.options.is_from_client {
            return matches!(row, [only] if raw(only) == "\\." || (raw(only).is_empty() && self.is_named.len() > 1));
        }
        let is_empty =
            row.iter().all(|field| raw(field).trim_ascii().is_empty() || (raw(field) == "\"\"" && row.len() > 1));
        if is_empty && (row.len() > 1 || self.is_named.len() == 1) {
            self.reading.empty_rows.fetch_add(1, Ordering::Relaxed);
        }
        is_empty
    }

    #[inline]
    fn repeats_header(&self, row: &[Field], text: &str) -> bool {
        let spelled = |last: &Field| &text[row[0].start as usize..last.end as usize];
        self.header_text.as_ref().is_some_and(|header| row.last().map(spelled) == Some(header))
    }

    fn check_width(&self, fields: usize) -> Result<()> {
        let width = self.is_named.len();
        match &self.header {
            _ if fields == width => Ok(()),
            None => refuse!("it has {fields} fields, not {width}"),
            Some(header) => refuse!(
                "it has {fields} fields, but the header on {header} has {width}; a value with the delimiter in it \
                 needs quotes, and {}",
                title_hint()
            ),
        }
    }

    fn rows(&self, stretch: Stretch, fields: &[Field]) -> Result<Rows> {
        let (text, capacity) = (stretch.text()?, fields.len() / self.is_named.len() + 1);
        let bytes_each = text.len() / self.is_named.len() * 3 / 2;
        let mut columns = self.is_named.iter().map(|_| TextColumn::with_capacity(capacity, bytes_each)).collect_vec();
        let is_verbatim = !(self.dialect.has_escapes || self.trims) && self.reading.options.nulls.is_empty();
        let mut starts = Vec::with_capacity(capacity);
        for row in fields.split_inclusive(|field| field.ends_row).filter(|row| !self.is_left_out(row, text)) {
            let mut add = || {
                self.check_width(row.len())?;
                if self.repeats_header(row, text) {
                    refuse!("it repeats the header; load the files that were joined one by one");
                }
                for (at, ((field, column), is_named)) in row.iter().zip(&mut columns).zip(&self.is_named).enumerate() {
                    let (bytes, range) = (text.as_bytes(), field.start as usize..field.end as usize);
                    if is_verbatim && *is_named && !range.is_empty() && Some(bytes[range.start]) != self.dialect.quote {
                        column.push_from(bytes, range);
                        continue;
                    }
                    match self.value(&text[range])? {
                        Some(value) if *is_named => column.push(Some(&value)),
                        Some(value) if at == 0 && !value.trim().is_empty() => {
                            refuse!(
                                "field 1 has a value, but no name in the header; name it, or from pandas save with index=False"
                            )
                        }
                        Some(value) if !value.trim().is_empty() => {
                            refuse!(
                                "field {} has a value, but no name in the header; name it, or {}",
                                at + 1,
                                title_hint()
                            )
                        }
                        _ => column.push(None),
                    }
                }
                Ok::<_, Error>(())
            };
            add().map_err(|error| error.within(stretch.place(row[0].start as usize)))?;
            starts.push(row[0].start);
        }
        let named = columns.into_iter().zip(&self.is_named).filter(|(_, is_named)| **is_named);
        let columns = named.map(|(column, _)| column.finish()).collect::<Result<_>>()?;
        Ok(Rows {
            batch: batch_of(&self.schema, columns, starts.len())?,
            spellings: self.spellings(),
            place: Box::new(move |row| stretch.place(starts[row] as usize)),
        })
    }
}

/// A comma, unless the first line has another of the usual delimiters and the sniffer agrees.
fn delimiter_of(text: &[u8], has_decimal_comma: bool) -> u8 {
    let text = text.trim_ascii_start();
    let sample = &text[..memchr::memrchr(b'\n', &text[..text.len().min(SAMPLE_BYTES)]).unwrap_or(text.len())];
    let first_line = sample.split(|byte| matches!(byte, b'\n' | b'\r')).next().unwrap_or_default();
    let is_possible = |delimiter: &u8| DELIMITERS.contains(delimiter) && first_line.contains(delimiter);
    if has_decimal_comma && is_possible(&b';') {
        return b';';
    }
    let sniffed = DELIMITERS[1..].iter().any(is_possible).then(|| csv_nose::Sniffer::new().sniff_bytes(sample).ok());
    sniffed.flatten().map(|found| found.dialect.delimiter).filter(is_possible).unwrap_or(b',')
}

fn check_header(names: &[String], has_delimiter: bool) -> Result<()> {
    if let ([only], false) = (names, has_delimiter)
        && let Some(other) = only.bytes().find(|byte| DELIMITERS.contains(byte))
    {
        let other = if other == b'\t' { "tab".into() } else { format!("'{}'", char::from(other)) };
        refuse!(
            "the header is one field with {other} in it; give {}, or {}",
            option("delimiter", &other),
            title_hint()
        );
    }
    if let Some(name) = names.iter().find(|name| !has_delimiter && name.contains(';')) {
        refuse!("the header has {name}, so the delimiter is unclear; give it, as with {}", option("delimiter", "';'"));
    }
    match names.iter().filter(|name| !name.is_empty()).duplicates().next() {
        Some(name) => {
            refuse!("the header names {name} twice; if it is not a header, give {}", option("header", "false"))
        }
        None => Ok(()),
    }
}

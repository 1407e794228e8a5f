//! The options of `COPY … FROM` and `ingest`.

use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};

use crate::error::{Result, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    Parquet,
    Csv,
    Tsv,
    /// PostgreSQL's `COPY` text: tabs, `\N` and backslash escapes.
    Text,
    Json,
    Arrow,
}

impl Format {
    pub(super) fn of_extension(extension: &str) -> Option<Self> {
        Some(match extension.to_ascii_lowercase().as_str() {
            "parquet" | "parq" | "pq" => Self::Parquet,
            "csv" => Self::Csv,
            "tsv" | "tab" => Self::Tsv,
            "json" | "jsonl" | "ndjson" => Self::Json,
            "arrow" | "arrows" | "feather" | "ipc" => Self::Arrow,
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    pub fn named(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().as_str() {
            "gz" | "gzip" => Some(Self::Gzip),
            "zst" | "zstd" => Some(Self::Zstd),
            _ => None,
        }
    }
}

/// How files are read. The names and values are those of `COPY … FROM`, in `docs/loading.md`.
///
/// ```
/// let options = runfold::ReadOptions::default().with("delimiter", ";")?.with("null", "NA")?;
/// # Ok::<_, runfold::Error>(())
/// ```
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReadOptions {
    pub(crate) format: Option<Format>,
    pub(super) compression: Option<Compression>,
    encoding: Option<String>,
    pub(super) delimiter: Option<u8>,
    /// `Some(None)` if nothing quotes.
    pub(super) quote: Option<Option<u8>>,
    pub(crate) header: Option<bool>,
    /// The names of a CSV's fields in order, whatever its header says.
    pub(crate) columns: Vec<String>,
    /// As in PostgreSQL, a client's header is passed over and its empty rows count.
    pub(crate) is_from_client: bool,
    pub(super) skip: u64,
    pub(super) trim: bool,
    pub(super) nulls: Vec<String>,
    pub(super) date_formats: Vec<String>,
    pub(super) decimal_comma: bool,
    pub(super) thousands: Option<char>,
}

impl ReadOptions {
    /// Sets one option. `null` and `date_format` may be given several times.
    pub fn with(mut self, name: &str, value: &str) -> Result<Self> {
        let lower = value.to_ascii_lowercase();
        let flag = || match lower.as_str() {
            "true" | "on" | "1" => Ok::<_, crate::Error>(true),
            "false" | "off" | "0" => Ok(false),
            _ => refuse!("the option {name} is true or false, not '{value}'"),
        };
        let character = || match (lower.as_str(), value.as_bytes()) {
            ("tab" | "\\t", _) => Ok::<_, crate::Error>(b'\t'),
            (_, [only]) if !matches!(only, b'\n' | b'\r') => Ok(*only),
            _ => refuse!("the option {name} takes one ASCII character, not '{value}'"),
        };
        match name {
            "format" => match Format::of_extension(value).or((lower == "text").then_some(Format::Text)) {
                None => refuse!("'{value}' is not a format; they are parquet, csv, tsv, json, arrow and text"),
                format => self.format = format,
            },
            "compression" => match Compression::named(value).or((lower == "none").then_some(Compression::None)) {
                None => refuse!("'{value}' is not a compression; they are gzip, zstd and none"),
                compression => self.compression = compression,
            },
            "encoding" if Encoding::for_label_no_replacement(value.as_bytes()).is_none() => {
                refuse!("'{value}' is not an encoding; use a name such as windows-1252, utf-16le or shift_jis")
            }
            "encoding" => self.encoding = Some(lower),
            "delimiter" => self.delimiter = Some(character()?),
            "quote" => self.quote = Some((!matches!(lower.as_str(), "" | "none")).then(character).transpose()?),
            "header" => self.header = Some(flag()?),
            "skip" => match value.parse() {
                Ok(lines) => self.skip = lines,
                Err(_) => refuse!("the option skip takes a number of lines, not '{value}'"),
            },
            "trim" => self.trim = flag()?,
            "null" => self.nulls.push(value.to_owned()),
            "date_format" if chrono::format::StrftimeItems::new(value).parse().is_err() || !value.contains('%') => {
                refuse!("'{value}' is not a date format; write one such as %d/%m/%Y")
            }
            "date_format" => self.date_formats.push(value.to_owned()),
            "decimal_comma" => self.decimal_comma = flag()?,
            "thousands" => match value.parse() {
                Ok(separator @ (',' | '.' | ' ' | '\'' | '_' | '\u{a0}' | '\u{202f}')) => {
                    self.thousands = Some(separator)
                }
                _ => refuse!("the option thousands takes a comma, point, space, apostrophe or underscore"),
            },
            _ => refuse!(
                "{name} is not an option for loading; they are format, compression, encoding, delimiter, quote, \
                 header, skip, trim, null, date_format, decimal_comma and thousands"
            ),
        }
        Ok(self)
    }

    /// `None` for UTF-8, which is checked and not converted.
    pub(super) fn encoding(&self) -> Option<&'static Encoding> {
        Encoding::for_label(self.encoding.as_ref()?.as_bytes()).filter(|encoding| *encoding != encoding_rs::UTF_8)
    }

    pub(super) fn is_null(&self, text: &str) -> bool {
        self.nulls.iter().any(|null| null == text)
    }
}

/// An option as both `ingest` and `COPY` spell it, for a message.
pub(super) fn option(name: &str, value: &str) -> String {
    let value = if value.is_empty() { String::new() } else { format!(" {value}") };
    format!("--{}{value} (in COPY: {}{value})", name.replace('_', "-"), name.to_uppercase())
}

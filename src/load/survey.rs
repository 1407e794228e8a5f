//! Choosing the types of new columns from all of their values.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::compute::kernels::cast_utils::string_to_datetime;
use arrow::datatypes::{DataType, Field, TimeUnit};
use futures::TryStreamExt;

use super::options::option;
use super::values::{hint, plain_number, shown};
use super::{Format, ReadOptions, Reading, Rows, SourceFile, dates, read};
use crate::catalog::TableDef;
use crate::error::{Result, refuse};
use crate::functions::UTC;

const MISSING_WORDS: [&str; 13] =
    ["NA", "N/A", "n/a", "#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "NULL", "null", "None", "\\N", "-"];
/// The usual ways to write a number, other than as SQL does.
const LOCAL_NUMBERS: [&[(&str, &str)]; 3] = [
    &[("thousands", ",")],
    &[("decimal_comma", "on"), ("thousands", ".")],
    &[("decimal_comma", "on"), ("thousands", " ")],
];

/// What one value of text looks like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Null,
    Boolean,
    Integer,
    /// Too long for a float to hold.
    LongInteger,
    Float,
    Date,
    Timestamp,
    /// A timestamp with an offset.
    Instant,
    Nanoseconds,
    /// Digits that no number would give back: leading zeros, or too many.
    Code,
    /// The next three need an option to be read.
    Missing,
    LocalNumber,
    LocalDate,
    /// A number as a spreadsheet shows it, such as `$5` or `(17.75)`.
    Formatted,
    Text,
}

fn number_kind(text: &str) -> Option<Kind> {
    let digits = text.strip_prefix('-').unwrap_or(text);
    if matches!(digits, "NaN" | "nan" | "inf" | "Inf" | "Infinity") {
        return Some(Kind::Float);
    }
    let is_finite = digits.starts_with(|first: char| first.is_ascii_digit() || first == '.')
        && text.parse::<f64>().ok()?.is_finite();
    let mantissa = digits.split(['e', 'E']).next()?;
    let significant = mantissa.trim_matches(['0', '.']).bytes().filter(u8::is_ascii_digit).count();
    is_finite.then(|| match digits.as_bytes() {
        [b'0', b'0'..=b'9', ..] => Kind::Code,
        _ if text.parse::<i64>().is_ok() => {
            if digits.len() > 15 {
                Kind::LongInteger
            } else {
                Kind::Integer
            }
        }
        // "12e3" is more often a part number than a float, which is written 1.2e4 or 1e+05.
        _ if significant > 17 || !digits.contains(['.', '+', '-']) => Kind::Code,
        _ => Kind::Float,
    })
}

fn time_kind(text: &str, options: &ReadOptions) -> Option<Kind> {
    let is_iso = options.date_formats.is_empty() && string_to_datetime(&chrono::Utc, text).is_ok();
    let iso = if is_iso { text.to_owned() } else { dates::to_iso(text, &options.date_formats)? };
    string_to_datetime(&chrono::Utc, &iso).ok()?;
    let after_seconds = iso.get("2026-01-01T00:00:00".len()..).unwrap_or_default();
    let zone = after_seconds.trim_start_matches(|character: char| character.is_ascii_digit() || character == '.');
    Some(match after_seconds[..after_seconds.len() - zone.len()].trim_end_matches('0').len() {
        _ if iso.len() == "2026-01-01".len() => Kind::Date,
        _ if !zone.is_empty() => Kind::Instant,
        8.. => Kind::Nanoseconds,
        _ => Kind::Timestamp,
    })
}

fn is_formatted_number(text: &str) -> bool {
    let bare = text.trim_matches(['$', '€', '£', '¥', '%', '(', ')', '-', '−', ' ']);
    (bare != text || !bare.is_ascii())
        && bare.starts_with(char::is_numeric)
        && bare.chars().all(|character| character.is_numeric() || ".,．\u{a0}\u{202f}".contains(character))
}

pub fn kind_of(text: &str, options: &ReadOptions) -> Kind {
    let text = text.trim();
    let number = || number_kind(&plain_number(text, options)?);
    let reads_as = |options: &[(&str, &str)], kind: fn(&str, &ReadOptions) -> Option<Kind>| {
        let options = options.iter().try_fold(ReadOptions::default(), |all, (name, value)| all.with(name, value));
        options.is_ok_and(|options| kind(text, &options).is_some_and(|kind| kind != Kind::Code))
    };
    let local_number = |options: &[_]| reads_as(options, |text, options| number_kind(&plain_number(text, options)?));
    let local_date = |format| reads_as(&[("date_format", format)], time_kind);
    if text.is_empty() || options.is_null(text) {
        Kind::Null
    } else if text.eq_ignore_ascii_case("true") || text.eq_ignore_ascii_case("false") {
        Kind::Boolean
    } else if MISSING_WORDS.contains(&text) {
        Kind::Missing
    } else if let Some(kind) = number().or_else(|| time_kind(text, options)) {
        kind
    } else if LOCAL_NUMBERS.into_iter().any(local_number) {
        Kind::LocalNumber
    } else if ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y"]
        .into_iter()
        .any(local_date)
    {
        Kind::LocalDate
    } else if is_formatted_number(text) {
        Kind::Formatted
    } else {
        Kind::Text
    }
}

#[derive(Clone)]
enum Evidence {
    Typed(DataType),
    /// An example of each kind seen.
    Spelled(BTreeMap<Kind, String>),
}

/// A column that a table lacks.
pub struct NewColumn {
    pub field: Field,
    /// Whether its type comes from how its values look.
    pub is_inferred: bool,
}

/// What has been seen of the columns that a table lacks.
#[derive(Clone)]
pub struct Survey {
    table: Option<Arc<TableDef>>,
    columns: Vec<(String, Evidence)>,
    /// Once set, only the columns already seen are looked at.
    is_closed: bool,
}

impl Survey {
    pub fn new(table: Option<&Arc<TableDef>>) -> Self {
        Self { table: table.cloned(), columns: Vec::new(), is_closed: false }
    }

    /// Takes no more columns. Returns whether other files could change the types of those that it has.
    pub fn close(&mut self) -> bool {
        self.is_closed = true;
        self.columns.iter().any(|(_, evidence)| matches!(evidence, Evidence::Spelled(_)))
    }

    fn evidence(&mut self, name: &str, first: impl FnOnce() -> Evidence) -> Option<&mut Evidence> {
        let is_same = |other: &String| other == name || other.to_lowercase() == name.to_lowercase();
        let mut known = self.table.iter().flat_map(|table| table.schema.fields());
        if !self.columns.iter().any(|(seen, _)| is_same(seen)) {
            if self.is_closed || known.any(|field| is_same(field.name())) {
                return None;
            }
            self.columns.push((name.to_owned(), first()));
        }
        self.columns.iter_mut().find(|(seen, _)| is_same(seen)).map(|(_, evidence)| evidence)
    }

    /// Returns whether more values could change the column's type.
    fn note_text<'a>(&mut self, name: &str, values: impl Iterator<Item = (Kind, &'a str)>) -> bool {
        let Some(Evidence::Spelled(kinds)) = self.evidence(name, || Evidence::Spelled(BTreeMap::new())) else {
            return false;
        };
        if !kinds.contains_key(&Kind::Text) {
            for (kind, value) in values {
                kinds.entry(kind).or_insert_with(|| value.trim().to_owned());
                if kind == Kind::Text {
                    break;
                }
            }
        }
        !kinds.contains_key(&Kind::Text)
    }

    /// Returns whether more rows with these columns could change a type.
    pub fn note(&mut self, rows: &Rows, options: &ReadOptions) -> Result<bool> {
        let (fields, mut is_open) = (rows.batch.schema_ref().fields(), false);
        let is_data = |field: &&Arc<Field>| (Kind::Integer..=Kind::Code).contains(&kind_of(field.name(), options));
        if let Some(field) = fields
            .iter()
            .find(is_data)
            .filter(|_| options.header.is_none() && rows.batch.num_rows() == 0 && !rows.spellings.is_empty())
        {
            refuse!(
                "its first row has {}, which looks like data; give {}, or {} if it is a name",
                shown(field.name()),
                option("header", "false"),
                option("header", "true")
            );
        }
        for (at, (field, values)) in fields.iter().zip(rows.batch.columns()).enumerate() {
            let Some(spelling) = rows.spellings.get(at) else {
                self.evidence(field.name(), || Evidence::Typed(field.data_type().clone()));
                continue;
            };
            let kind = |value| match kind_of(value, options) {
                Kind::Null if spelling.has_strings && !value.is_empty() => Kind::Text,
                Kind::Boolean
                | Kind::Integer
                | Kind::LongInteger
                | Kind::Float
                | Kind::LocalNumber
                | Kind::Formatted
                    if spelling.has_strings =>
                {
                    Kind::Code
                }
                kind => kind,
            };
            is_open |= self
                .note_text(field.name(), values.as_string::<i64>().iter().flatten().map(|value| (kind(value), value)));
        }
        Ok(is_open)
    }

    /// Reads as much of a file as bears on the types.
    pub async fn note_file(&mut self, file: &SourceFile, reading: &Arc<Reading>) -> Result<()> {
        let read = async {
            let (mut chunks, options) = (read::chunks_of(file, None, reading), &reading.options);
            while let Some(chunk) = chunks.try_next().await? {
                if !self.note(&chunk.decode()?, options)? && file.format(options) != Format::Json {
                    break;
                }
            }
            Ok::<_, crate::Error>(())
        };
        read.await.map_err(|error| error.within(&file.name))?;
        for folder in file.folder_values() {
            self.note_text(
                &folder.column,
                folder.value.iter().map(|value| (kind_of(value, &reading.options), &value[..])),
            );
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<NewColumn>> {
        let column = |(name, evidence): (String, Evidence)| {
            let (data_type, is_inferred) = match evidence {
                Evidence::Typed(data_type) => (data_type, false),
                Evidence::Spelled(kinds) => (type_of(&name, kinds)?, true),
            };
            Ok(NewColumn { field: Field::new(name, data_type, true), is_inferred })
        };
        self.columns.into_iter().map(column).collect()
    }
}

/// The narrowest type that keeps every value. It refuses to call a column text for want of an option.
fn type_of(column: &str, mut kinds: BTreeMap<Kind, String>) -> Result<DataType> {
    use Kind::*;
    kinds.remove(&Null);
    let only = |allowed: &[Kind]| !kinds.is_empty() && kinds.keys().all(|kind| allowed.contains(kind));
    let timestamp = |unit, is_instant: bool| DataType::Timestamp(unit, is_instant.then(|| UTC.into()));
    Ok(if only(&[Boolean]) {
        DataType::Boolean
    } else if only(&[Integer, LongInteger]) {
        DataType::Int64
    } else if only(&[Integer, Float]) {
        DataType::Float64
    } else if only(&[Date]) {
        DataType::Date32
    } else if only(&[Date, Timestamp, Instant, Nanoseconds]) {
        let unit = if kinds.contains_key(&Nanoseconds) { TimeUnit::Nanosecond } else { TimeUnit::Microsecond };
        timestamp(unit, kinds.contains_key(&Instant))
    } else {
        let needs_option = only(&[Boolean, Missing])
            || only(&[Integer, LongInteger, Float, Missing, LocalNumber, Formatted])
            || only(&[Date, Timestamp, Instant, Nanoseconds, Missing, LocalDate]);
        let settled_by = kinds.iter().find_map(|(kind, value)| Some((hint(*kind, value)?, value)));
        if let Some((hint, value)) = settled_by.filter(|_| needs_option && !only(&[Missing])) {
            refuse!(
                "column {column} has the value {}; {hint}, or create the table with that column as TEXT",
                shown(value)
            );
        }
        DataType::Utf8View
    })
}

//! Parsing a column of text as its table's type, exactly or not at all.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, LargeStringArray};
use arrow::compute::cast;
use arrow::compute::kernels::cmp::distinct;
use arrow::datatypes::{DataType, Field, Float64Type, TimeUnit};
use arrow::json::ReaderBuilder;

use super::options::option;
use super::survey::{Kind, kind_of};
use super::{ReadOptions, dates};
use crate::arrays::map_leaf_types;
use crate::error::{Error, Result, refuse};
use crate::functions::{array_items, cast_as_postgres};

/// A value as a message quotes it.
pub fn shown(value: &str) -> String {
    const MAX_CHARACTERS: usize = 80;
    let ellipsis = if value.chars().nth(MAX_CHARACTERS).is_some() { "…" } else { "" };
    format!("'{}{ellipsis}'", value.chars().take(MAX_CHARACTERS).collect::<String>())
}

/// The options that would make sense of a value of this kind.
pub fn hint(kind: Kind, value: &str) -> Option<String> {
    Some(match kind {
        Kind::Missing => format!("if it means NULL, give {}", option("null", &shown(value))),
        Kind::LocalNumber => {
            format!(
                "say how numbers are written, with {} or {}",
                option("decimal_comma", ""),
                option("thousands", "','")
            )
        }
        Kind::LocalDate => format!(
            "say how dates are written, as with {}; %y is a year of two digits",
            option("date_format", "'%d/%m/%Y'")
        ),
        Kind::Formatted => "save it as a plain number, such as -17.75".into(),
        _ => return None,
    })
}

/// An error is about the first value, so it is exact only for a column of one.
pub fn parse(values: &LargeStringArray, to: &DataType, options: &ReadOptions) -> Result<ArrayRef> {
    let changes_meaning = match to {
        _ if to.is_numeric() => options.decimal_comma || options.thousands.is_some() || !options.nulls.is_empty(),
        _ => !options.date_formats.is_empty(),
    };
    if let Some(Ok(parsed)) = (!changes_meaning).then(|| parse_plain(values, to)) {
        return Ok(parsed);
    }
    let plain: Result<LargeStringArray> =
        values.iter().map(|value| value.map_or(Ok(None), |value| to_plain(value, to, options))).collect();
    plain.and_then(|plain| parse_plain(&plain, to)).map_err(|error| {
        let value = values.iter().flatten().next().unwrap_or_default();
        let kind = match kind_of(value, options) {
            Kind::Missing => Kind::Missing,
            Kind::Date | Kind::Timestamp | Kind::Instant | Kind::Nanoseconds if to.is_temporal() => Kind::Text,
            _ if matches!(to, DataType::Timestamp(..) | DataType::Date32) => Kind::LocalDate,
            kind => kind,
        };
        let reason = hint(kind, value).or_else(|| to.is_nested().then(|| error.to_string()));
        let reason = reason.map(|reason| format!("; {reason}")).unwrap_or_default();
        Error::invalid(format!("{} can't be stored as {to}{reason}", shown(value)))
    })
}

/// The number with a point and no separators, if it is written as the options say.
pub fn plain_number<'a>(text: &'a str, options: &ReadOptions) -> Option<Cow<'a, str>> {
    let point = if options.decimal_comma { ',' } else { '.' };
    if !options.decimal_comma && options.thousands.is_none_or(|separator| !text.contains(separator)) {
        return Some(text.into());
    }
    let (whole, fraction) = text.split_at(text.find(point).unwrap_or(text.len()));
    let groups: Vec<&str> = whole.split(|character| Some(character) == options.thousands).collect();
    let is_grouped =
        groups[1..].iter().all(|group| group.len() == 3) && groups.iter().all(|group| !group.contains('.'));
    is_grouped.then(|| (groups.concat() + &fraction.replacen(point, ".", 1)).into())
}

/// The value as [`parse_plain`] reads it, or `None` for NULL.
fn to_plain<'a>(value: &'a str, to: &DataType, options: &ReadOptions) -> Result<Option<Cow<'a, str>>> {
    let value = value.trim();
    if value.is_empty() || options.is_null(value) {
        return Ok(None);
    }
    Ok(Some(match to {
        DataType::Timestamp(..) | DataType::Date32 | DataType::Date64 => {
            dates::to_iso(value, &options.date_formats).map_or(value.into(), Cow::Owned)
        }
        _ if to.is_numeric() => {
            let Some(number) = plain_number(value, options) else { refuse!("it is not a number") };
            // Spreadsheets and pandas write 1E+05 and 3.0 for whole numbers. A float holds 15 digits for certain.
            let number = match number.split_once(['e', 'E']).zip(number.parse::<f64>().ok()) {
                Some(((digits, _), float)) if digits.len() <= 16 && !to.is_floating() => float.to_string().into(),
                _ => number,
            };
            match number.split_once('.') {
                Some((whole, zeros)) if to.is_integer() && zeros.bytes().all(|digit| digit == b'0') => {
                    whole.to_owned().into()
                }
                _ => number,
            }
        }
        _ => value.into(),
    }))
}

fn parse_plain(values: &LargeStringArray, to: &DataType) -> Result<ArrayRef> {
    let text: ArrayRef = Arc::new(values.clone());
    match to {
        DataType::Decimal128(precision, scale @ 0..) => {
            let parse = |value| scaled(value, *scale as usize).ok_or_else(|| Error::invalid("it is not a decimal"));
            let decimals: Decimal128Array =
                values.iter().map(|value| value.map(parse).transpose()).collect::<Result<_>>()?;
            let decimals = decimals.with_precision_and_scale(*precision, *scale)?;
            decimals.validate_decimal_precision(*precision)?;
            Ok(Arc::new(decimals))
        }
        DataType::Float32 | DataType::Float64 => {
            let floats = cast_as_postgres(&text, to)?;
            let wide = cast(&floats, &DataType::Float64)?;
            let overflows = |(row, float): (usize, &f64)| {
                float.is_infinite() && values.value(row).contains(|character: char| character.is_ascii_digit())
            };
            if wide.as_primitive::<Float64Type>().values().iter().enumerate().any(overflows) {
                refuse!("it is out of range");
            }
            Ok(floats)
        }
        // Arrow would drop a time of day, and read six digits as a date.
        DataType::Date32 if values.iter().flatten().any(|value| !matches!(value.len(), 8 | 10)) => {
            let midnight = DataType::Timestamp(TimeUnit::Microsecond, None);
            let times = cast_as_postgres(&text, &midnight)?;
            let dates = cast(&times, to)?;
            if distinct(&times, &cast(&dates, &midnight)?)?.has_true() {
                refuse!("it has a time of day");
            }
            Ok(dates)
        }
        // Arrow would read a bare number as nanoseconds.
        DataType::Time32(_) | DataType::Time64(_) if values.iter().flatten().any(|value| !value.contains(':')) => {
            refuse!("it is not a time of day")
        }
        _ if to.is_nested() => parse_nested(values, to),
        _ => Ok(cast_as_postgres(&text, to)?),
    }
}

/// A decimal in units of `10^-scale`, unless that would drop a digit.
fn scaled(text: &str, scale: usize) -> Option<i128> {
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let (kept, dropped) = fraction.split_at_checked(scale.min(fraction.len()))?;
    let padded = whole.bytes().chain(kept.bytes()).chain(std::iter::repeat_n(b'0', scale - kept.len()));
    let value = padded
        .map(char::from)
        .try_fold(0i128, |value, digit| value.checked_mul(10)?.checked_add(digit.to_digit(10)?.into()))?;
    (whole.len() + fraction.len() > 0 && dropped.bytes().all(|digit| digit == b'0'))
        .then_some(if text.starts_with('-') { -value } else { value })
}

/// Lists, structs and maps are JSON, and a flat list may be in PostgreSQL's braces.
/// Their leaves pass through text, since Arrow's reader would cut 1.5 to 1.
fn parse_nested(values: &LargeStringArray, to: &DataType) -> Result<ArrayRef> {
    let as_text = Field::new("value", map_leaf_types(to, &|_| DataType::Utf8), true);
    let mut decoder = ReaderBuilder::new_with_field(as_text)
        .with_coerce_primitive(true)
        .with_strict_mode(true)
        .with_batch_size(values.len() + 1)
        .build_decoder()?;
    for (row, value) in values.iter().enumerate() {
        match value.unwrap_or("null") {
            braced
                if braced.starts_with('{') && matches!(to, DataType::List(item) if !item.data_type().is_nested()) =>
            {
                decoder.decode(serde_json::Value::from(array_items(braced)?).to_string().as_bytes())?
            }
            json => decoder.decode(json.as_bytes())?,
        };
        decoder.decode(b"\n")?;
        if decoder.len() != row + 1 || decoder.has_partial_record() {
            refuse!("it is not one JSON value");
        }
    }
    match decoder.flush()? {
        Some(batch) => Ok(cast_as_postgres(batch.column(0), to)?),
        None => Ok(arrow::array::new_empty_array(to)),
    }
}

/// Refuses a value that would have given an inferred column another type, such as a code with leading zeros.
pub fn check_still_number(values: &LargeStringArray, to: &DataType, options: &ReadOptions) -> Result<()> {
    let may_differ = |value: &&str| {
        value.len() > 15
            || value.contains(['e', 'E'])
            || matches!(value.as_bytes(), [b'0', b'0'..=b'9', ..] | [b'+' | b'-', b'0', ..] | [b'+', ..])
    };
    let differs = |value: &&str| match kind_of(value, options) {
        Kind::Code | Kind::Text => true,
        kind => kind == Kind::LongInteger && to.is_floating(),
    };
    match values.iter().flatten().map(str::trim).filter(may_differ).find(differs) {
        Some(value) => refuse!(
            "{} would lose digits as {to}, the type that earlier rows gave this column; \
             create the table with the type that you mean",
            shown(value)
        ),
        None => Ok(()),
    }
}

//! Values as clients send them, in text or in binary, and as SQL spells them.

use std::error::Error;

use bytes::Buf;
use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Utc};
use itertools::Itertools;
use postgres_types::{FromSql, Kind, Type};

use crate::describe::literal;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

pub enum Value {
    Null,
    /// As PostgreSQL writes it in text.
    Text(String),
    List(Vec<Value>),
}

/// The name for a cast to a type. Text and whatever Runfold lacks have none.
pub fn sql_type(of: &Type) -> Option<String> {
    let name = match *of {
        Type::BOOL => "BOOLEAN",
        Type::INT2 => "SMALLINT",
        Type::INT4 => "INT",
        Type::INT8 | Type::OID => "BIGINT",
        Type::FLOAT4 => "REAL",
        Type::FLOAT8 => "DOUBLE",
        Type::NUMERIC => "NUMERIC",
        Type::TEXT | Type::VARCHAR => "TEXT",
        Type::BYTEA => "BYTEA",
        Type::DATE => "DATE",
        Type::TIME => "TIME",
        Type::TIMESTAMP => "TIMESTAMP",
        Type::TIMESTAMPTZ => "TIMESTAMPTZ",
        Type::INTERVAL => "INTERVAL",
        _ => return if let Kind::Array(item) = of.kind() { Some(sql_type(item)? + "[]") } else { None },
    };
    Some(name.into())
}

/// PostgreSQL's binary `numeric`: digits in base 10,000, of which the first has the given power.
fn numeric(mut raw: &[u8]) -> Result<String> {
    let (count, power, sign, scale) = (raw.try_get_u16()?, raw.try_get_i16()?, raw.try_get_u16()?, raw.try_get_u16()?);
    let digits: Vec<u16> = (0..count).map(|_| raw.try_get_u16()).try_collect()?;
    if !matches!(sign, 0 | 0x4000) || !(-20..20).contains(&power) || scale > 76 {
        return Err("it is not finite, or has too many digits".into());
    }
    let group =
        |at: i16| format!("{:04}", usize::try_from(power - at).ok().and_then(|at| digits.get(at)).unwrap_or(&0));
    let whole: String = (0..=power).rev().map(group).collect();
    let fraction: String = (1..=scale.div_ceil(4) as i16).map(|at| group(-at)).collect();
    let (whole, sign) = (whole.trim_start_matches('0'), if sign == 0 { "" } else { "-" });
    Ok(format!("{sign}{whole:0>1}{}{}", if scale > 0 { "." } else { "" }, &fraction[..scale.into()]))
}

impl<'a> FromSql<'a> for Value {
    fn from_sql(of: &Type, mut raw: &'a [u8]) -> Result<Self> {
        Ok(Self::Text(match *of {
            _ if matches!(of.kind(), Kind::Array(_)) => return Vec::from_sql(of, raw).map(Self::List),
            Type::BOOL => bool::from_sql(of, raw)?.to_string(),
            Type::INT2 => i16::from_sql(of, raw)?.to_string(),
            Type::INT4 => i32::from_sql(of, raw)?.to_string(),
            Type::INT8 => i64::from_sql(of, raw)?.to_string(),
            Type::OID => u32::from_sql(of, raw)?.to_string(),
            Type::FLOAT4 => format!("{:?}", f32::from_sql(of, raw)?),
            Type::FLOAT8 => format!("{:?}", f64::from_sql(of, raw)?),
            Type::NUMERIC => numeric(raw)?,
            Type::BYTEA => format!("\\x{}", hex::encode(raw)),
            Type::UUID => uuid::Uuid::from_slice(raw)?.to_string(),
            Type::DATE => NaiveDate::from_sql(of, raw)?.to_string(),
            Type::TIME => NaiveTime::from_sql(of, raw)?.to_string(),
            Type::TIMESTAMP => NaiveDateTime::from_sql(of, raw)?.to_string(),
            Type::TIMESTAMPTZ => DateTime::<Utc>::from_sql(of, raw)?.to_rfc3339(),
            Type::INTERVAL => format!(
                "{2} months {1} days {0} microseconds",
                raw.try_get_i64()?,
                raw.try_get_i32()?,
                raw.try_get_i32()?
            ),
            Type::JSONB => std::str::from_utf8(raw.get(1..).unwrap_or_default())?.into(),
            Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME | Type::CHAR | Type::JSON => {
                std::str::from_utf8(raw)?.into()
            }
            _ => return Err("Runfold has no such type".into()),
        }))
    }

    fn from_sql_null(_: &Type) -> Result<Self> {
        Ok(Self::Null)
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

/// A decimal's digits with its point moved by its exponent, and how many follow the point.
fn without_exponent(text: &str) -> Result<(String, usize)> {
    let (number, power) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (sign, number) = number.split_at(usize::from(number.starts_with(['-', '+'])));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let (digits, scale) = ([whole, fraction].concat(), fraction.len() as i64 - i64::from(power.parse::<i8>()?));
    if digits.is_empty() || !digits.bytes().all(|digit| digit.is_ascii_digit()) || scale > 38 {
        return Err("it is not finite, or has too many digits".into());
    }
    let (zeros, scale) = ("0".repeat((-scale).max(0) as usize), scale.max(0) as usize);
    let digits = format!("{digits:0>0$}{zeros}", scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    Ok((format!("{sign}{whole}{}{fraction}", if scale > 0 { "." } else { "" }), scale))
}

/// A number that is safe after a minus or before a cast.
fn bracketed(number: String) -> String {
    if number.starts_with('-') { format!("({number})") } else { number }
}

impl Value {
    pub fn read(bytes: Option<&[u8]>, of: &Type, is_binary: bool) -> Result<Self> {
        match bytes {
            Some(text) if !is_binary && matches!(of.kind(), Kind::Array(_)) => {
                let items = runfold::array_items(std::str::from_utf8(text)?)?.into_iter();
                Ok(Self::List(items.map(|item| item.map_or(Self::Null, Self::Text)).collect()))
            }
            Some(text) if !is_binary => Ok(Self::Text(std::str::from_utf8(text)?.into())),
            bytes => Self::from_sql_nullable(of, bytes),
        }
    }

    /// Everything that is not parsed here is put in quotes, so no value can be read as SQL.
    pub fn literal(&self, of: &Type) -> Result<String> {
        let text = match (self, of.kind()) {
            (Self::Text(text), _) => text,
            (Self::List(items), Kind::Array(item)) => {
                return Ok(format!(
                    "ARRAY[{}]",
                    items.iter().map(|value| value.literal(item)).collect::<Result<Vec<_>>>()?.join(", ")
                ));
            }
            _ => return Ok("NULL".into()),
        };
        let cast = |to: &str| format!("CAST({} AS {to})", literal(text));
        Ok(match *of {
            Type::INT2 | Type::INT4 | Type::INT8 | Type::OID => bracketed(text.trim().parse::<i64>()?.to_string()),
            Type::FLOAT4 | Type::FLOAT8 => match text.trim().parse::<f64>()? {
                finite if finite.is_finite() => bracketed(format!("{finite:?}")),
                _ => cast("DOUBLE"),
            },
            Type::NUMERIC => {
                let (plain, scale) = without_exponent(text.trim())?;
                format!("CAST('{plain}' AS NUMERIC(38, {scale}))")
            }
            Type::BOOL if matches!(&text[..], "t" | "true") => "TRUE".into(),
            Type::BOOL if matches!(&text[..], "f" | "false") => "FALSE".into(),
            Type::BOOL => cast("BOOLEAN"),
            Type::BYTEA => {
                format!("X'{}'", hex::encode(text.strip_prefix("\\x").map_or(Ok(text.clone().into()), hex::decode)?))
            }
            Type::DATE | Type::TIME | Type::TIMESTAMP | Type::TIMESTAMPTZ => {
                format!("{}::{}", literal(text), of.name())
            }
            Type::INTERVAL => cast("INTERVAL"),
            _ => literal(text),
        })
    }

    /// SQL that has a parameter's type, for finding the types of a statement's columns.
    pub fn stand_in(of: Option<&Type>, is_null: bool) -> String {
        let value = match of {
            _ if is_null => "NULL",
            Some(&Type::INTERVAL) | None | Some(&Type::TEXT) => "'1 day'",
            Some(&Type::DATE | &Type::TIMESTAMP | &Type::TIMESTAMPTZ) => "'2000-01-01'",
            Some(_) => "'1'",
        };
        of.and_then(sql_type)
            .map_or(if is_null { "''".into() } else { value.into() }, |name| format!("CAST({value} AS {name})"))
    }
}

//! Range partitions, and how long rows are kept. Values here are a column's ordinals.

use std::ops::Range;

use arrow::datatypes::{DataType, IntervalMonthDayNano};
use chrono::{DateTime, Datelike, Months, NaiveDate, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

use super::ColumnId;
use crate::functions::{NANOS_PER_DAY, floor_to, ticks_per_second};

/// A partition is known by the first value of its range.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Partitioning {
    pub column: ColumnId,
    pub stride: Stride,
    /// The least value allowed.
    pub start: Option<i64>,
    /// The least value that is too large.
    pub end: Option<i64>,
}

/// Ranges of one width, which start `phase` past each multiple of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stride {
    Ticks {
        width: i64,
        phase: i64,
    },
    /// Months are counted from January of year 0.
    Months {
        width: i64,
        phase: i64,
        ticks_per_day: i64,
    },
}

impl Stride {
    /// How many of a time type's units make a day; `None` for other types.
    pub fn ticks_per_day(data_type: &DataType) -> Option<i64> {
        match data_type {
            DataType::Date32 => Some(1),
            DataType::Timestamp(unit, _) => Some(86_400 * ticks_per_second(*unit)),
            _ => None,
        }
    }

    /// The ranges of `width` of which one starts at `origin`, or in its month.
    /// `None` unless the width is positive, and either months or a whole number of ticks.
    pub fn of_time(width: IntervalMonthDayNano, origin: i64, ticks_per_day: i64) -> Option<Self> {
        let nanos = i128::from(width.days) * i128::from(NANOS_PER_DAY) + i128::from(width.nanoseconds);
        let nanos_per_tick = i128::from(NANOS_PER_DAY / ticks_per_day);
        match (i64::from(width.months), nanos) {
            (width @ 1.., 0) => {
                Some(Self::Months { width, phase: month_of(origin, ticks_per_day)?.rem_euclid(width), ticks_per_day })
            }
            (0, 1..) if nanos % nanos_per_tick == 0 => {
                Self::of_ticks((nanos / nanos_per_tick).try_into().ok()?, origin)
            }
            _ => None,
        }
    }

    pub fn of_ticks(width: i64, origin: i64) -> Option<Self> {
        (width > 0).then(|| Self::Ticks { width, phase: origin.rem_euclid(width) })
    }

    /// The range that holds `value`, if both of its ends can be represented.
    pub fn range_of(self, value: i64) -> Option<Range<i64>> {
        match self {
            Self::Ticks { width, phase } => {
                floor_to(value, width, phase).and_then(|start| Some(start..start.checked_add(width)?))
            }
            Self::Months { width, phase, ticks_per_day } => {
                let start_of = |month: i64| {
                    let date = NaiveDate::from_ymd_opt(
                        month.div_euclid(12).try_into().ok()?,
                        month.rem_euclid(12) as u32 + 1,
                        1,
                    )?;
                    i64::from(date.to_epoch_days()).checked_mul(ticks_per_day)
                };
                let month = floor_to(month_of(value, ticks_per_day)?, width, phase)?;
                Some(start_of(month)?..start_of(month + width)?)
            }
        }
    }
}

fn month_of(ticks: i64, ticks_per_day: i64) -> Option<i64> {
    let date = NaiveDate::from_epoch_days(ticks.div_euclid(ticks_per_day).try_into().ok()?)?;
    Some(i64::from(date.year()) * 12 + i64::from(date.month0()))
}

/// How far back from now a table keeps rows, or a view keeps groups.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// As the user wrote it.
    pub text: String,
    pub months: u32,
    pub seconds: i64,
}

impl Retention {
    /// The oldest time to keep, in a type with `ticks_per_day`; `None` if that is before all time.
    pub fn cutoff(&self, now: DateTime<Utc>, ticks_per_day: i64) -> Option<i64> {
        let cutoff = now
            .checked_sub_months(Months::new(self.months))?
            .checked_sub_signed(TimeDelta::try_seconds(self.seconds)?)?;
        (i128::from(cutoff.timestamp()) * i128::from(ticks_per_day)).div_euclid(86_400).try_into().ok()
    }
}

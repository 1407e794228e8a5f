//! Converting between UTC and a zone's wall clock, in seconds, for any year.

use arrow::array::timezone::Tz;
use chrono::{DateTime, Datelike, NaiveDate, Offset, TimeZone};

const DAY: i64 = 86_400;
/// The zone tables list daylight saving up to this year.
const LAST_LISTED_YEAR: i32 = 2099;

/// A time zone.
#[derive(Clone, Copy, Debug)]
pub struct Zone(pub Tz);

impl Zone {
    /// How far the wall clock is ahead of UTC at an instant.
    pub fn offset_at(self, utc: i64) -> Option<i64> {
        let mut time = DateTime::from_timestamp(utc, 0)?.naive_utc();
        if time.year() > LAST_LISTED_YEAR {
            // The rules go by weekday and date, so a listed year with the same calendar stands in.
            let calendar = |year| NaiveDate::from_ymd_opt(year, 1, 1).map(|day| (day.weekday(), day.leap_year()));
            time = time.with_year(
                (LAST_LISTED_YEAR - 27..=LAST_LISTED_YEAR)
                    .rev()
                    .find(|&year| calendar(year) == calendar(time.year()))?,
            )?;
        }
        Some(self.0.offset_from_utc_datetime(&time).fix().local_minus_utc().into())
    }

    /// The first and last instants at which the wall clock shows `local`; they differ in a repeated
    /// hour. If the clock skipped `local`, both are the instant it jumped.
    pub fn instants(self, local: i64) -> Option<(i64, i64)> {
        let (before, after) = (self.offset_at(local - DAY)?, self.offset_at(local + DAY)?);
        if before == after && self.offset_at(local - before)? == before {
            return Some((local - before, local - before));
        }
        let shown = |offset| (self.offset_at(local - offset) == Some(offset)).then_some(local - offset);
        match (shown(before), shown(after)) {
            (Some(first), Some(last)) => Some((first, last)),
            (Some(only), None) | (None, Some(only)) => Some((only, only)),
            (None, None) => {
                let (mut old, mut new) = (local - after, local - before);
                while new - old > 1 {
                    let middle = old.midpoint(new);
                    *(if self.offset_at(middle)? == before { &mut old } else { &mut new }) = middle;
                }
                Some((new, new))
            }
        }
    }
}

//! Converting between UTC and a zone's wall clock, for any year. Times are seconds unless stated.

use arrow::array::timezone::Tz;
use arrow::datatypes::TimeUnit;
use chrono::{DateTime, Datelike, NaiveDate, Offset, TimeZone};

const DAY: i64 = 86_400;
/// The zone tables list daylight saving up to this year.
const LAST_LISTED_YEAR: i32 = 2099;

/// A time zone.
#[derive(Clone, Copy, Debug)]
pub struct Zone(pub Tz);

pub fn ticks_per_second(unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    }
}

impl Zone {
    /// The zone's name as Arrow wants it, from any letter case; `None` if it is no zone.
    pub fn spelling(name: &str) -> Option<&str> {
        let listed =
            || chrono_tz::TZ_VARIANTS.iter().map(|zone| zone.name()).find(|zone| zone.eq_ignore_ascii_case(name));
        name.parse::<Tz>().is_ok().then_some(name).or_else(listed)
    }

    /// The wall clock at an instant, both in ticks of which `second` make one second.
    pub fn wall_clock(self, instant: i64, second: i64) -> Option<i64> {
        instant.checked_add(self.offset_at(instant.div_euclid(second))? * second)
    }

    /// The instant for a wall clock, as PostgreSQL reads it: the later of a repeated time, and a
    /// skipped one as if the clock had not yet jumped.
    pub fn instant_of(self, local: i64, second: i64) -> Option<i64> {
        let seconds = local.div_euclid(second);
        let (_, last) = self.instants(seconds)?;
        let offset = if last + self.offset_at(last)? == seconds { seconds - last } else { self.offset_at(last - 1)? };
        local.checked_sub(offset * second)
    }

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

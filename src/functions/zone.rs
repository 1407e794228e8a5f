//! Converting between UTC and a zone's wall clock, for any year. Times are seconds unless stated.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::datatypes::TimeUnit;
use chrono::{DateTime, Datelike, NaiveDate, Offset, TimeZone};
use parking_lot::Mutex;

const DAY: i64 = 86_400;
/// The zone tables list daylight saving up to this year.
const LAST_LISTED_YEAR: i32 = 2099;

type Offsets = Arc<[(i64, i64)]>;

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
                let jump = self.change_between(local - after, local - before)?;
                Some((jump, jump))
            }
        }
    }

    /// The instant, after `old` and up to `new`, at which the offset changes.
    fn change_between(self, mut old: i64, mut new: i64) -> Option<i64> {
        let before = self.offset_at(old)?;
        while new - old > 1 {
            let middle = old.midpoint(new);
            *(if self.offset_at(middle)? == before { &mut old } else { &mut new }) = middle;
        }
        Some(new)
    }

    /// Each offset from 1970 on, with the instant at which it begins.
    fn offsets(self) -> Option<Offsets> {
        static KNOWN: Mutex<BTreeMap<String, Offsets>> = Mutex::new(BTreeMap::new());
        let name = self.0.to_string();
        if let Some(offsets) = KNOWN.lock().get(&name) {
            return Some(Arc::clone(offsets));
        }
        let mut offsets = vec![(0, self.offset_at(0)?)];
        for day in 1..366 * i64::from(LAST_LISTED_YEAR - 1969) {
            let offset = self.offset_at(day * DAY)?;
            if offset != offsets.last()?.1 {
                offsets.push((self.change_between((day - 1) * DAY, day * DAY)?, offset));
            }
        }
        Some(Arc::clone(KNOWN.lock().entry(name).or_insert(offsets.into())))
    }

    /// An instant from which on every offset, and every change of it, is a multiple of `step`; `None` if
    /// today's are not. Both are in ticks, of which `second` make one second.
    pub fn aligned_from(self, step: i64, second: i64) -> Option<i64> {
        let (offsets, is_aligned) =
            (self.offsets()?, |seconds: i64| i128::from(seconds) * i128::from(second) % i128::from(step) == 0);
        let first = offsets.iter().rposition(|(_, offset)| !is_aligned(*offset)).map_or(0, |odd| odd + 1);
        let from = offsets.iter().rposition(|(start, _)| !is_aligned(*start)).map_or(first, |odd| odd.max(first));
        let (start, _) = offsets.get(from).filter(|(start, _)| is_aligned(DAY) && *start < 60 * 365 * DAY)?;
        start.checked_mul(second)
    }
}

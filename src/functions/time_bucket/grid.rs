//! A grid of time buckets. Times are *ticks* since 1970: days for a date, its unit for a timestamp.
//!
//! With a zone, the grid lies on that zone's wall clock. Where the clock repeats an hour, buckets
//! shorter than a day repeat with it; longer ones start at the first of the two instants.

use std::cell::Cell;

use arrow::datatypes::{IntervalMonthDayNano, TimeUnit};
use chrono::{Datelike, Months, NaiveDate};
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;

use crate::functions::zone::{Zone, ticks_per_second};

pub const NANOS_PER_DAY: i64 = 86_400_000_000_000;
/// Monday 2000-01-03, so that weeks start on Mondays and months in January.
pub const DEFAULT_ORIGIN_DAY: i64 = 10_959;

/// The largest value at or below `value` that is `phase` past a multiple of `width`.
/// `phase` must lie in `0..width`.
#[inline]
pub fn floor_to(value: i64, width: i64, phase: i64) -> Option<i64> {
    let past = value.rem_euclid(width) - phase;
    value.checked_sub(if past < 0 { past + width } else { past })
}

/// How ticks relate to the calendar.
#[derive(Clone, Copy)]
pub struct Clock {
    ticks_per_day: i64,
    /// The zone whose wall clock the input shows, if it is not an instant.
    input_zone: Option<Zone>,
    grid_zone: Option<Zone>,
}

impl Clock {
    pub fn dates() -> Self {
        Self { ticks_per_day: 1, input_zone: None, grid_zone: None }
    }

    pub fn timestamps(unit: TimeUnit, input_zone: Option<Zone>, grid_zone: Option<Zone>) -> Self {
        Self { ticks_per_day: 86_400 * ticks_per_second(unit), input_zone, grid_zone }
    }

    /// The days and time of an interval, in ticks.
    fn ticks(self, interval: IntervalMonthDayNano, role: &str) -> Result<i64> {
        let nanos_per_tick = NANOS_PER_DAY / self.ticks_per_day;
        if interval.nanoseconds % nanos_per_tick != 0 {
            let unit = if self.ticks_per_day == 1 { "days, for a date" } else { "the timestamp's unit" };
            return exec_err!("time_bucket: the {role} must be a whole number of {unit}");
        }
        let ticks = i128::from(interval.days) * i128::from(self.ticks_per_day)
            + i128::from(interval.nanoseconds / nanos_per_tick);
        ticks.try_into().map_err(|_| exec_datafusion_err!("time_bucket: the {role} is too large"))
    }

    fn wall_clock(self, instant: i64, zone: Option<Zone>) -> Option<i64> {
        zone.map_or(Some(instant), |zone| zone.wall_clock(instant, self.ticks_per_day / 86_400))
    }

    fn instants(self, local: i64, zone: Option<Zone>) -> Option<(i64, i64)> {
        let Some(zone) = zone else { return Some((local, local)) };
        let second = self.ticks_per_day / 86_400;
        let (first, last) = zone.instants(local.div_euclid(second))?;
        let ticks = |seconds: i64| seconds.checked_mul(second)?.checked_add(local.rem_euclid(second));
        Some((ticks(first)?, ticks(last)?))
    }

    fn date(self, ticks: i64) -> Option<NaiveDate> {
        NaiveDate::from_epoch_days(ticks.div_euclid(self.ticks_per_day).try_into().ok()?)
    }

    fn midnight(self, date: NaiveDate) -> Option<i64> {
        i64::from(date.to_epoch_days()).checked_mul(self.ticks_per_day)
    }

    fn month_number(self, ticks: i64) -> Option<i64> {
        self.date(ticks).map(|date| i64::from(date.year()) * 12 + i64::from(date.month0()))
    }

    fn add_months(self, ticks: i64, months: i32) -> Option<i64> {
        if months == 0 {
            return Some(ticks);
        }
        let (date, step) = (self.date(ticks)?, Months::new(months.unsigned_abs()));
        let moved = if months < 0 { date.checked_sub_months(step) } else { date.checked_add_months(step) }?;
        self.midnight(moved)?.checked_add(ticks.rem_euclid(self.ticks_per_day))
    }
}

/// Buckets of `width` months or ticks, which start `phase` past each multiple of it on a wall clock.
pub struct BucketGrid {
    pub monthly: bool,
    pub width: i64,
    pub phase: i64,
    /// `None` for UTC.
    pub clock: Option<String>,
}

pub struct Grid {
    clock: Clock,
    /// Whether `width` and `phase` count months rather than ticks.
    monthly: bool,
    width: i64,
    phase: i64,
    offset_months: i32,
    offset_ticks: i64,
    /// The last bucket's wall-clock start and its instants. Neighbouring rows mostly share it.
    recent: Cell<Option<(i64, (i64, i64))>>,
}

impl Grid {
    pub fn new(
        clock: Clock,
        width: IntervalMonthDayNano,
        origin: Option<i64>,
        offset: IntervalMonthDayNano,
    ) -> Result<Self> {
        let monthly = width.months != 0;
        if monthly && (width.days != 0 || width.nanoseconds != 0) {
            return exec_err!("time_bucket: a width in months can't also have days or a time");
        }
        let width = if monthly { width.months.into() } else { clock.ticks(width, "width")? };
        if width <= 0 {
            return exec_err!("time_bucket: the width must be greater than 0");
        }
        let origin = match origin {
            Some(origin) => clock
                .instants(origin, clock.input_zone)
                .and_then(|(_, instant)| clock.wall_clock(instant, clock.grid_zone)),
            None => Some(DEFAULT_ORIGIN_DAY * clock.ticks_per_day),
        };
        let origin = origin.and_then(|origin| if monthly { clock.month_number(origin) } else { Some(origin) });
        let phase =
            origin.ok_or_else(|| exec_datafusion_err!("time_bucket: the origin is out of range"))?.rem_euclid(width);
        Ok(Self {
            clock,
            monthly,
            width,
            phase,
            offset_months: offset.months,
            offset_ticks: clock.ticks(offset, "offset")?,
            recent: Cell::new(None),
        })
    }

    /// The grid's shape, unless it is one of months that start in mid-month.
    pub fn shape(&self) -> Option<BucketGrid> {
        let shift = match (self.monthly, self.offset_months, self.offset_ticks) {
            (true, months, 0) => i64::from(months),
            (false, 0, ticks) => ticks,
            _ => return None,
        };
        let name =
            |zone: Option<Zone>| zone.map(|zone| zone.0.to_string()).filter(|name| name != crate::functions::UTC);
        let clock = match (name(self.clock.input_zone), name(self.clock.grid_zone)) {
            (None, grid) => grid,
            (Some(input), grid) => Some(format!("{grid:?} seen from {input}")),
        };
        let phase = (i128::from(self.phase) + i128::from(shift)).rem_euclid(self.width.into()) as i64;
        Some(BucketGrid { monthly: self.monthly, width: self.width, phase, clock })
    }

    /// The start of the bucket that holds `time`, or `None` if it is out of range.
    #[inline]
    pub fn start_of(&self, time: i64) -> Option<i64> {
        let clock = self.clock;
        if clock.grid_zone.is_none() {
            return self.wall_clock_start(time);
        }
        let (_, instant) = clock.instants(time, clock.input_zone)?;
        let start = self.wall_clock_start(clock.wall_clock(instant, clock.grid_zone)?)?;
        let (first, last) = match self.recent.get() {
            Some((recent, instants)) if recent == start => instants,
            _ => clock.instants(start, clock.grid_zone)?,
        };
        self.recent.set(Some((start, (first, last))));
        let repeats = !self.monthly && self.width < clock.ticks_per_day;
        clock.wall_clock(if repeats && last <= instant { last } else { first }, clock.input_zone)
    }

    #[inline]
    fn wall_clock_start(&self, local: i64) -> Option<i64> {
        let shifted =
            self.clock.add_months(local, self.offset_months.checked_neg()?)?.checked_sub(self.offset_ticks)?;
        let start = if self.monthly {
            let month = floor_to(self.clock.month_number(shifted)?, self.width, self.phase)?;
            self.clock.midnight(NaiveDate::from_ymd_opt(
                month.div_euclid(12).try_into().ok()?,
                month.rem_euclid(12) as u32 + 1,
                1,
            )?)?
        } else {
            floor_to(shifted, self.width, self.phase)?
        };
        self.clock.add_months(start, self.offset_months)?.checked_add(self.offset_ticks)
    }
}

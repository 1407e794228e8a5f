//! Dates and times in other spellings, rewritten as ISO 8601.

use chrono::format::{Parsed, StrftimeItems, parse_and_remainder};
use chrono::{Datelike, NaiveTime};

/// Spellings that can mean only one day.
const UNAMBIGUOUS: [&str; 7] = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y"];
const TIMES: [&str; 4] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];

/// Tries the user's formats, then the unambiguous ones. A format with no time of day may be followed by one.
pub fn to_iso(text: &str, formats: &[String]) -> Option<String> {
    formats.iter().map(String::as_str).chain(UNAMBIGUOUS).find_map(|format| {
        let mut parsed = Parsed::new();
        let rest = parse_and_remainder(&mut parsed, text, StrftimeItems::new(format)).ok()?;
        if parsed.timestamp().is_some() || parsed.offset().is_some() {
            return parsed.to_datetime().ok().filter(|_| rest.is_empty()).map(|time| time.to_rfc3339());
        }
        // %Y also takes "24", as the year 24.
        let date = parsed.to_naive_date().ok().filter(|date| date.year() >= 1000)?;
        if let Ok(time) = parsed.to_naive_time() {
            return rest.is_empty().then(|| format!("{date}T{time}"));
        }
        if rest.is_empty() {
            return parsed.hour_mod_12().is_none().then(|| date.to_string());
        }
        let rest = rest.strip_prefix([' ', 'T', ','])?.trim_start();
        let (time, zone) = TIMES.iter().find_map(|format| NaiveTime::parse_and_remainder(rest, format).ok())?;
        Some(format!("{date}T{time}{zone}"))
    })
}

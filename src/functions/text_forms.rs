//! PostgreSQL's spellings of bytes, intervals and arrays, which Arrow does not read.

use itertools::Itertools;

use crate::error::{Error, Result, refuse};

/// `\x00ff` is hexadecimal. Any other text is its own bytes.
pub(super) fn bytes_of(text: &str) -> Result<Vec<u8>, hex::FromHexError> {
    text.strip_prefix("\\x").map_or_else(|| Ok(text.into()), hex::decode)
}

/// Spells out the `04:05` or `04:05:06` that ends an interval.
pub fn spell_interval(text: &str) -> String {
    let spell = |word: &str| {
        let (parts, sign) =
            (word.trim_start_matches(['-', '+']).split(':'), if word.starts_with('-') { "-" } else { "" });
        match parts.clone().count() {
            2 | 3 => {
                parts.zip(["hours", "minutes", "seconds"]).map(|(part, unit)| format!("{sign}{part} {unit}")).join(" ")
            }
            _ => word.into(),
        }
    };
    text.split_whitespace().map(spell).join(" ")
}

/// The items of a flat array as PostgreSQL writes it, such as `{1,"a,b",NULL}`.
pub fn array_items(text: &str) -> Result<Vec<Option<String>>> {
    let inner = text.trim().strip_prefix('{').and_then(|text| text.strip_suffix('}'));
    let inner = inner.ok_or_else(|| Error::invalid("it is not in braces"))?;
    let (mut characters, mut items) = (inner.trim().chars().peekable(), Vec::new());
    while characters.peek().is_some() {
        let (mut item, mut is_in_quotes, mut was_quoted) = (String::new(), false, false);
        while let Some(character) = characters.next().filter(|character| is_in_quotes || *character != ',') {
            match character {
                '\\' => item.extend(characters.next()),
                '"' => (is_in_quotes, was_quoted) = (!is_in_quotes, true),
                '{' if !is_in_quotes => refuse!("it has more than one dimension"),
                ' ' if !is_in_quotes && (was_quoted || item.is_empty()) => {}
                _ => item.push(character),
            }
        }
        items.push((was_quoted || !item.eq_ignore_ascii_case("null")).then_some(item));
    }
    Ok(items)
}

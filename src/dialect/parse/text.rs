//! Finding places in SQL text: where its statements end, its parameters are, and an error is.

use std::ops::Range;

use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Location, Token, Tokenizer};

use super::{normalize, tokenize};
use crate::dialect::limits;
use crate::error::{Error, Place, Result};

/// The offsets just after each semicolon, if the only quoting is plain strings and there is no comment.
fn plain_ends(sql: &[u8]) -> Option<Vec<usize>> {
    let (mut ends, mut at) = (Vec::new(), 0);
    while let Some(byte) = sql.get(at) {
        match byte {
            b';' => ends.push(at + 1),
            // A letter before a quote changes what ends it.
            b'\'' if at > 0 && (sql[at - 1].is_ascii_alphanumeric() || sql[at - 1] == b'&') => return None,
            b'\'' => at += 1 + memchr::memchr(b'\'', &sql[at + 1..])?,
            b'-' if sql.get(at + 1) == Some(&b'-') => return None,
            b'"' | b'`' | b'$' | b'/' | b'#' => return None,
            _ => {}
        }
        at += 1;
    }
    Some(ends)
}

/// Splits SQL into the statements that a semicolon ends, and the unfinished rest.
///
/// Statements that hold only comments are left out, and so is such a rest.
pub fn complete_statements(sql: &str) -> (Vec<&str>, &str) {
    let (mut statements, mut start) = (Vec::new(), 0);
    if let Some(ends) = plain_ends(sql.as_bytes()) {
        for end in ends {
            statements
                .extend(Some(sql[std::mem::replace(&mut start, end)..end].trim_start()).filter(|text| *text != ";"));
        }
        return (statements, Some(&sql[start..]).filter(|rest| !rest.trim().is_empty()).unwrap_or(""));
    }
    let mut tokens = Vec::new();
    // An error, such as an open quote, leaves the tokens before it; what follows is unfinished.
    let ends_cleanly = Tokenizer::new(&GenericDialect, sql).tokenize_with_location_into_buf(&mut tokens).is_ok();
    let (mut offsets, mut has_content) = (Offsets::new(sql), false);
    for token in &tokens {
        match token.token {
            Token::SemiColon => {
                let end = offsets.of(token.span.end);
                statements.extend(std::mem::take(&mut has_content).then(|| sql[start..end].trim_start()));
                start = end;
            }
            Token::Whitespace(_) => {}
            _ => has_content = true,
        }
    }
    (statements, if has_content || !ends_cleanly { &sql[start..] } else { "" })
}

/// Where SQL has `$1`, `$2` and so on, in order, each with its number.
pub fn parameters_in(sql: &str) -> Result<Vec<(Range<usize>, usize)>> {
    limits::check_size(sql)?;
    let (mut offsets, mut found) = (Offsets::new(sql), Vec::new());
    for token in if sql.contains('$') { tokenize(sql)? } else { Vec::new() } {
        if let Token::Placeholder(name) = &token.token
            && let Some(Ok(number @ 1..)) = name.strip_prefix('$').map(str::parse::<u16>)
        {
            found.push((offsets.of(token.span.start)..offsets.of(token.span.end), number.into()));
        }
    }
    Ok(found)
}

/// Turns what an error knows of its place into an offset in `sql`.
pub fn locate(error: Error, sql: &str) -> Error {
    let start = match error.place() {
        Some(Place::LineAndColumn(line, column)) => Some(Location::new(*line, *column)),
        Some(Place::Name(name)) => tokenize(sql).unwrap_or_default().into_iter().find_map(|token| match token.token {
            Token::Word(word) if normalize(&word.to_ident(token.span)) == *name => Some(token.span.start),
            _ => None,
        }),
        _ => None,
    };
    match start {
        Some(start) => error.at(Place::Offset(Offsets::new(sql).of(start))),
        None => error,
    }
}

/// Byte offsets for the tokenizer's lines and columns, asked for in order.
pub(super) struct Offsets<'a> {
    pub sql: &'a str,
    offset: usize,
    at: Location,
}

impl<'a> Offsets<'a> {
    pub fn new(sql: &'a str) -> Self {
        Self { sql, offset: 0, at: Location::new(1, 1) }
    }

    pub fn of(&mut self, location: Location) -> usize {
        for character in self.sql[self.offset..].chars() {
            if self.at >= location {
                break;
            }
            self.offset += character.len_utf8();
            self.at = if character == '\n' {
                Location::new(self.at.line + 1, 1)
            } else {
                Location::new(self.at.line, self.at.column + 1)
            };
        }
        self.offset
    }
}

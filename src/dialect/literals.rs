//! Reading the rows of `INSERT … VALUES` straight from its text. Tokens and a syntax tree for each
//! value cost several times the insert. Anything but plain literals is left to the parser.

use std::borrow::Cow;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::sql::sqlparser::ast::{self, Expr, SetExpr, UnaryOperator, Value};
use memchr::memchr;

use super::{MAX_SQL_BYTES, Statement, parse, parse_on_conflict};

pub enum Literal<'a> {
    Null,
    Number {
        negative: bool,
        digits: &'a str,
    },
    /// With the type that it is written as, if any.
    Text(Cow<'a, str>, Option<TimeType>),
    Boolean(bool),
}

#[derive(Clone, Copy)]
pub enum TimeType {
    Date,
    Timestamp,
    Timestamptz,
}

impl TimeType {
    fn named(word: &str) -> Option<Self> {
        let names = [("date", Self::Date), ("timestamp", Self::Timestamp), ("timestamptz", Self::Timestamptz)];
        names.into_iter().find(|(name, _)| word.eq_ignore_ascii_case(name)).map(|(_, named)| named)
    }

    pub fn is(self, data_type: &DataType) -> bool {
        matches!(
            (self, data_type),
            (Self::Date, DataType::Date32)
                | (Self::Timestamp, DataType::Timestamp(TimeUnit::Microsecond, None))
                | (Self::Timestamptz, DataType::Timestamp(TimeUnit::Microsecond, Some(_)))
        )
    }
}

impl<'a> Literal<'a> {
    pub fn of(expr: &'a Expr) -> Option<Self> {
        match expr {
            Expr::Value(value) => match &value.value {
                Value::Null => Some(Self::Null),
                Value::Number(digits, _) => Some(Self::Number { negative: false, digits }),
                Value::SingleQuotedString(text) => Some(Self::Text(text.into(), None)),
                Value::Boolean(value) => Some(Self::Boolean(*value)),
                _ => None,
            },
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match Self::of(expr)? {
                Self::Number { negative: false, digits } => Some(Self::Number { negative: true, digits }),
                _ => None,
            },
            _ => None,
        }
    }
}

/// Rows of equal width, one after another.
pub struct Literals<'a> {
    pub values: Vec<Literal<'a>>,
    pub width: usize,
}

/// The text that is still to read, from its next character that is not white space.
struct Scanner<'a>(&'a str);

impl<'a> Scanner<'a> {
    fn advance(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.0.split_at(bytes);
        self.0 = rest.trim_ascii_start();
        taken
    }

    fn skip(&mut self, symbol: &str) -> bool {
        self.0.starts_with(symbol).then(|| self.advance(symbol.len())).is_some()
    }

    fn word(&mut self) -> &'a str {
        self.advance(self.0.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_').count())
    }

    fn number(&mut self, negative: bool) -> Option<Literal<'a>> {
        let bytes = self.0.as_bytes();
        let digits = |from: usize| from + bytes[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        let mut end = Some(digits(0)).filter(|end| *end > 0)?;
        if bytes.get(end) == Some(&b'.') {
            end = digits(end + 1);
        }
        if let [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] | [b'e' | b'E', b'0'..=b'9', ..] = bytes[end..] {
            end = digits(end + 2);
        }
        Some(Literal::Number { negative, digits: self.advance(end) })
    }

    fn text(&mut self) -> Option<Cow<'a, str>> {
        let (body, mut end, mut has_quotes) = (self.0.strip_prefix('\'')?, 0, false);
        loop {
            end += memchr(b'\'', &body.as_bytes()[end..])?;
            if !body[end + 1..].starts_with('\'') {
                self.advance(end + 2);
                return Some(if has_quotes { body[..end].replace("''", "'").into() } else { body[..end].into() });
            }
            (end, has_quotes) = (end + 2, true);
        }
    }

    fn literal(&mut self) -> Option<Literal<'a>> {
        match self.0.as_bytes().first()? {
            b'0'..=b'9' => self.number(false),
            b'-' => self.skip("-").then(|| self.number(true))?,
            // A bound parameter that is negative.
            b'(' => self.skip("(-").then(|| self.number(true))?.filter(|_| self.skip(")")),
            b'\'' => {
                let text = self.text()?;
                Some(Literal::Text(text, if self.skip("::") { Some(TimeType::named(self.word())?) } else { None }))
            }
            _ => match self.word() {
                word if word.eq_ignore_ascii_case("null") => Some(Literal::Null),
                word if word.eq_ignore_ascii_case("true") => Some(Literal::Boolean(true)),
                word if word.eq_ignore_ascii_case("false") => Some(Literal::Boolean(false)),
                word => Some(Literal::Text(self.text()?, Some(TimeType::named(word)?))),
            },
        }
    }

    fn rows(&mut self) -> Option<Literals<'a>> {
        let (mut values, mut width) = (Vec::with_capacity(self.0.len() / 8), None);
        while values.is_empty() || self.skip(",") {
            let before = self.skip("(").then_some(values.len())?;
            while values.len() == before || self.skip(",") {
                values.push(self.literal()?);
            }
            (self.skip(")") && *width.get_or_insert(values.len() - before) == values.len() - before).then_some(())?;
        }
        Some(Literals { values, width: width? })
    }
}

/// If `sql` is one insert of plain literals: the statement with a stand-in for its rows, and the rows.
pub fn literal_insert(sql: &str) -> Option<(ast::Insert, Literals<'_>)> {
    const KEYWORD: &[u8] = b"values";
    let sql = Some(sql.trim_ascii()).filter(|_| sql.len() <= MAX_SQL_BYTES)?;
    sql.get(.."insert".len()).filter(|first| first.eq_ignore_ascii_case("insert"))?;
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || byte.is_ascii_whitespace() || b"_.,()\"".contains(byte);
    let starts_rows = |at: &usize| {
        let (word, rest) = sql.as_bytes()[*at..].split_at_checked(KEYWORD.len()).unwrap_or_default();
        word.eq_ignore_ascii_case(KEYWORD) && rest.trim_ascii_start().starts_with(b"(")
    };
    let at = sql.bytes().take_while(is_plain).enumerate().map(|(at, _)| at).find(starts_rows)?;
    let (head, rows) = sql.split_at(at + KEYWORD.len());
    // An alias of the table reaches into ON CONFLICT, which is parsed apart here.
    head.split(|character: char| !character.is_ascii_alphanumeric() && character != '_')
        .all(|word| !word.eq_ignore_ascii_case("as"))
        .then_some(())?;
    let mut scanner = Scanner(rows.trim_ascii_start());
    let rows = scanner.rows()?;
    let Statement::Standard(statement) = parse(&format!("{head} (NULL)")).ok()?.pop()? else { return None };
    let ast::Statement::Insert(mut insert) = *statement else { return None };
    matches!(&*insert.source.as_ref()?.body, SetExpr::Values(values) if values.rows.len() == 1).then_some(())?;
    match scanner.0.strip_suffix(';').unwrap_or(scanner.0) {
        "" => {}
        clause if scanner.word().eq_ignore_ascii_case("on") => insert.on = parse_on_conflict(clause).ok()?,
        _ => return None,
    }
    Some((insert, rows))
}

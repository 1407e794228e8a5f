//! Refusing SQL that would overflow the stack or take too long to plan, before it is parsed.
//!
//! The parser bounds its own recursion, but builds `1 + 1 + …` and `… UNION …` as ever deeper trees
//! without recursing. Everything that later walks or drops such a tree does recurse.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use crate::error::{Error, ErrorKind, Result};

/// The longest SQL text that one call or statement may have.
pub const MAX_SQL_BYTES: usize = 16 << 20;
/// Parentheses, subqueries and the like, one inside another.
pub const MAX_NESTING: usize = 64;
/// Operators in one expression, along its deepest path.
const MAX_OPERATORS: usize = 256;
/// Joins, set operations and subqueries in one statement.
const MAX_RELATIONS: usize = 200;

fn over(limit: usize, of: &str) -> Error {
    Error::new(ErrorKind::Limit, format!("the statement is over the limit of {limit} {of}"))
}

pub fn check_size(sql: &str) -> Result<()> {
    if sql.len() > MAX_SQL_BYTES { Err(over(MAX_SQL_BYTES, "bytes")) } else { Ok(()) }
}

/// One pair of brackets, or the statement itself.
#[derive(Default)]
struct Level {
    /// The ANDs and ORs of the current list item, and the deepest of the terms that they have ended.
    terms: usize,
    deepest_term: usize,
    /// In the current term.
    operators: usize,
    deepest_child: usize,
    /// Of the items before it.
    deepest_item: usize,
    /// Whether a comma here joins tables.
    in_from: bool,
}

impl Level {
    fn depth(&self) -> usize {
        self.deepest_item.max(self.terms + self.deepest_term.max(self.operators + self.deepest_child))
    }

    fn next_item(&mut self, in_from: bool) {
        *self = Self { deepest_item: self.depth(), in_from, ..Self::default() };
    }
}

pub fn check_shape(tokens: &[TokenWithSpan]) -> Result<()> {
    use Keyword::*;
    let (mut level, mut outer, mut relations) = (Level::default(), Vec::new(), 0);
    for token in tokens {
        let keyword = if let Token::Word(word) = &token.token { word.keyword } else { NoKeyword };
        match (&token.token, keyword) {
            (Token::Number(..) | Token::SingleQuotedString(_) | Token::Period, _) => continue,
            (Token::Comma, _) => {
                relations += usize::from(level.in_from);
                level.next_item(level.in_from);
            }
            (_, WHEN | THEN | WHERE | HAVING | BY) => level.next_item(false),
            (_, AND | OR) => {
                level.deepest_term = level.deepest_term.max(level.operators + level.deepest_child);
                (level.terms, level.operators, level.deepest_child) = (level.terms + 1, 0, 0);
            }
            (_, FROM) => level.in_from = true,
            (Token::LParen | Token::LBracket | Token::LBrace, _) => outer.push(std::mem::take(&mut level)),
            (Token::RParen | Token::RBracket | Token::RBrace, _) => {
                let depth = std::mem::replace(&mut level, outer.pop().unwrap_or_default()).depth();
                level.deepest_child = level.deepest_child.max(depth);
                level.operators += usize::from(token.token == Token::RBracket);
            }
            (_, SELECT | JOIN | VALUES | TABLE) => {
                relations += 1;
                level.next_item(keyword == JOIN);
            }
            (
                _,
                NOT | XOR | IS | IN | LIKE | ILIKE | SIMILAR | RLIKE | REGEXP | BETWEEN | AT | COLLATE | OPERATOR
                | OVERLAPS | DIV | NULL | MEMBER | PIVOT | UNPIVOT,
            ) => level.operators += 1,
            (Token::Word(_), _) => continue,
            _ => level.operators += 1,
        }
        if outer.len() > MAX_NESTING {
            return Err(over(MAX_NESTING, "nested brackets"));
        }
        if level.depth() > MAX_OPERATORS {
            return Err(over(MAX_OPERATORS, "operators in one expression (for many alternatives, use IN)"));
        }
        if relations > MAX_RELATIONS {
            return Err(over(MAX_RELATIONS, "joins, unions and subqueries"));
        }
    }
    Ok(())
}

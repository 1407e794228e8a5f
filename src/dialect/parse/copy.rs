//! `COPY … FROM`, and the `COPY` whose other end is a server's client.

use datafusion::sql::sqlparser::ast::{self, Ident, ObjectName};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{IsOptional, Parser};
use datafusion::sql::sqlparser::tokenizer::Token;
use itertools::Itertools;

use super::{Offsets, Options, Statement, column_names, find_clause, is_word, options, parser, plain_value, tokenize};
use crate::dialect::limits;
use crate::error::{Result, refuse};

#[derive(Clone, Debug)]
pub struct CopyFrom {
    pub table: ObjectName,
    pub columns: Vec<String>,
    /// `None` for `STDIN`.
    pub location: Option<String>,
    pub options: Options,
    pub on_conflict: Option<ast::OnInsert>,
}

/// Reads options in brackets, or in the older spelling: `CSV HEADER DELIMITER AS ';'`.
fn copy_options(parser: &mut Parser) -> Result<Options> {
    let _ = parser.parse_keyword(Keyword::WITH);
    if parser.peek_token_ref().token == Token::LParen {
        return options(parser);
    }
    let mut options = Vec::new();
    while let Token::Word(word) = parser.peek_token().token
        && word.keyword != Keyword::ON
    {
        parser.advance_token();
        let name = word.value.to_ascii_lowercase();
        options.push(match name.as_str() {
            "csv" | "binary" => ("format".into(), Some(name)),
            "header" => (name, None),
            _ => {
                let _ = parser.parse_keyword(Keyword::AS);
                (name, Some(plain_value(parser)?))
            }
        });
    }
    Ok(options)
}

pub(super) fn copy_from(parser: &mut Parser, on_conflict: Option<ast::OnInsert>) -> Result<Statement> {
    parser.expect_keyword_is(Keyword::COPY)?;
    let (table, columns) = (parser.parse_object_name(false)?, column_names(parser, IsOptional::Optional)?);
    parser.expect_keyword_is(Keyword::FROM)?;
    let location = match parser.next_token().token {
        Token::SingleQuotedString(location) => Some(location),
        Token::Word(word) if word.keyword == Keyword::STDIN => None,
        _ => refuse!("COPY … FROM takes a file, folder, glob or URL in single quotes"),
    };
    Ok(Statement::CopyFrom(Box::new(CopyFrom {
        table,
        columns,
        location,
        options: copy_options(parser)?,
        on_conflict,
    })))
}

/// A `COPY … FROM STDIN` or `COPY … TO STDOUT`, whose rows its caller must carry.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClientCopy {
    /// Whether it is `TO STDOUT`.
    pub is_outgoing: bool,
    /// A query with the copy's columns. If the copy is outgoing, it also has its rows.
    pub query: String,
    /// With lower-case names.
    pub options: Vec<(String, Option<String>)>,
    /// The statement up to its options.
    pub head: String,
}

impl ClientCopy {
    /// `None` if `sql` is any other statement.
    pub fn parse(sql: &str) -> Result<Option<Self>> {
        limits::check_size(sql)?;
        let mut tokens = tokenize(sql)?;
        tokens.pop_if(|last| last.token == Token::SemiColon);
        let ends = |rest: &[_], direction, end| is_word(rest.first(), direction) && is_word(rest.get(1), end);
        let Some(at) = find_clause(&tokens, |rest| ends(rest, "from", "stdin") || ends(rest, "to", "stdout"))
            .filter(|at| *at > 1 && is_word(tokens.first(), "copy"))
        else {
            return Ok(None);
        };
        let (mut offsets, is_outgoing) = (Offsets::new(sql), is_word(tokens.get(at), "to"));
        let query = if tokens[1].token == Token::LParen {
            sql[offsets.of(tokens[1].span.end)..offsets.of(tokens[at - 1].span.start)].to_owned()
        } else {
            let mut source = parser(tokens[1..at].to_vec())?.parser;
            let (table, columns) = (source.parse_object_name(false)?, column_names(&mut source, IsOptional::Optional)?);
            let quoted = |name: &str| format!("\"{}\"", name.replace('"', "\"\""));
            let parts = table.0.iter().filter_map(|part| part.as_ident()).map(|name: &Ident| super::normalize(name));
            let list = if columns.is_empty() { "*".into() } else { columns.iter().map(|name| quoted(name)).join(", ") };
            format!("SELECT {list} FROM {}", parts.map(|name| quoted(&name)).join("."))
        };
        let head = sql[..offsets.of(tokens[at + 1].span.end)].to_owned();
        let mut rest = parser(tokens.split_off(at + 2))?.parser;
        let options = copy_options(&mut rest)?;
        if is_outgoing && rest.peek_token_ref().token != Token::EOF {
            rest.expected::<()>("end of statement", rest.peek_token())?;
        }
        Ok(Some(Self { is_outgoing, query, options, head }))
    }
}

//! Text to statements. Clauses that sqlparser lacks are taken out of the token list before it runs.

use datafusion::sql::parser::{DFParser, DFParserBuilder, Statement as DataFusionStatement};
use datafusion::sql::sqlparser::ast::{self, Ident, ObjectName};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{IsOptional, Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

use super::limits;
use crate::error::{Result, refuse};

#[derive(Clone, Debug)]
pub enum Statement {
    CreateTable(Box<CreateTable>),
    CreateView(Box<CreateView>),
    CopyFrom(CopyFrom),
    /// `SET`, or `RESET` if there is no value.
    Set {
        name: String,
        value: Option<String>,
    },
    /// Any other statement that sqlparser knows.
    Standard(Box<ast::Statement>),
    /// `EXPLAIN` and `COPY … TO`.
    DataFusion(DataFusionStatement),
}

#[derive(Clone, Debug)]
pub struct CreateTable {
    pub ast: ast::CreateTable,
    pub distributed_by: Vec<String>,
    pub options: Options,
}

#[derive(Clone, Debug)]
pub struct CreateView {
    pub name: ObjectName,
    pub columns: Vec<String>,
    pub or_replace: bool,
    pub if_not_exists: bool,
    pub options: Options,
    pub query: Box<ast::Query>,
    /// The query as typed.
    pub sql: String,
}

#[derive(Clone, Debug)]
pub struct CopyFrom {
    pub table: ObjectName,
    pub location: String,
    pub options: Options,
}

/// `(name [[=] value], …)`, with lower-case names.
pub type Options = Vec<(String, Option<String>)>;

/// An identifier as the catalog spells it.
pub fn normalize(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_ascii_lowercase() }
}

fn tokenize(sql: &str) -> Result<Vec<TokenWithSpan>> {
    let mut tokens = Tokenizer::new(&GenericDialect, sql).tokenize_with_location().map_err(ParserError::from)?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    Ok(tokens)
}

pub fn parse(sql: &str) -> Result<Vec<Statement>> {
    limits::check_size(sql)?;
    let (mut tokens, mut offsets, mut statements) =
        (tokenize(sql)?.into_iter().peekable(), Offsets::new(sql), Vec::new());
    while tokens.peek().is_some() {
        let statement: Vec<_> = tokens.by_ref().take_while(|token| token.token != Token::SemiColon).collect();
        if !statement.is_empty() {
            statements.push(parse_one(statement, &mut offsets)?);
        }
    }
    Ok(statements)
}

/// Splits SQL into the statements that a semicolon ends, and the unfinished rest.
///
/// Statements that hold only comments are left out, and so is such a rest.
pub fn complete_statements(sql: &str) -> (Vec<&str>, &str) {
    let mut tokens = Vec::new();
    // An error, such as an open quote, leaves the tokens before it; what follows is unfinished.
    let ends_cleanly = Tokenizer::new(&GenericDialect, sql).tokenize_with_location_into_buf(&mut tokens).is_ok();
    let (mut statements, mut offsets, mut start, mut has_content) = (Vec::new(), Offsets::new(sql), 0, false);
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

/// Byte offsets for the tokenizer's lines and columns, asked for in order.
struct Offsets<'a> {
    sql: &'a str,
    offset: usize,
    at: Location,
}

impl<'a> Offsets<'a> {
    fn new(sql: &'a str) -> Self {
        Self { sql, offset: 0, at: Location::new(1, 1) }
    }

    fn of(&mut self, location: Location) -> usize {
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

fn parser(tokens: Vec<TokenWithSpan>) -> Result<DFParser<'static>> {
    Ok(DFParserBuilder::new(tokens)
        .with_dialect(&GenericDialect)
        .with_recursion_limit(2 * limits::MAX_NESTING + 8)
        .build()?)
}

pub fn parse_query(sql: &str) -> Result<Box<ast::Query>> {
    Ok(parser(tokenize(sql)?)?.parser.parse_query()?)
}

pub fn parse_expr(sql: &str) -> Result<ast::Expr> {
    Ok(parser(tokenize(sql)?)?.parser.parse_expr()?)
}

fn is_word(token: Option<&TokenWithSpan>, text: &str) -> bool {
    matches!(token, Some(TokenWithSpan { token: Token::Word(word), .. }) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case(text))
}

fn parse_one(mut tokens: Vec<TokenWithSpan>, offsets: &mut Offsets) -> Result<Statement> {
    limits::check_shape(&tokens)?;
    let creates = |what| {
        is_word(tokens.first(), "create") && is_word(tokens.get(if is_word(tokens.get(1), "or") { 3 } else { 1 }), what)
    };
    let (creates_table, creates_view) = (creates("table"), creates("view"));
    if creates("materialized") {
        refuse!(
            "there are no materialized views; use CREATE VIEW name WITH (CONTINUOUS) AS SELECT …, which is always current"
        );
    }
    let copies_from =
        is_word(tokens.first(), "copy") && find_clause(&tokens, |rest| is_word(rest.first(), "from")).is_some();
    let (distributed_by, options) = if creates_table { take_table_clauses(&mut tokens)? } else { Default::default() };
    let end = tokens.last().map_or(Location::empty(), |token| token.span.end);
    let mut sql = parser(tokens)?;
    let statement = if creates_view {
        create_view(&mut sql.parser, offsets, end)?
    } else if copies_from {
        copy_from(&mut sql.parser)?
    } else if sql.parser.parse_keyword(Keyword::SET) {
        set(&mut sql.parser)?
    } else if sql.parser.parse_keyword(Keyword::RESET) {
        Statement::Set { name: setting_name(&mut sql.parser)?, value: None }
    } else {
        match sql.parse_statement()? {
            DataFusionStatement::Statement(statement) => match *statement {
                ast::Statement::CreateTable(ast) => {
                    Statement::CreateTable(Box::new(CreateTable { ast, distributed_by, options }))
                }
                _ => Statement::Standard(statement),
            },
            other => Statement::DataFusion(other),
        }
    };
    if sql.parser.peek_token_ref().token != Token::EOF {
        sql.parser.expected::<()>("end of statement", sql.parser.peek_token())?;
    }
    Ok(statement)
}

/// The first position outside all parentheses where `starts` holds.
fn find_clause(tokens: &[TokenWithSpan], starts: impl Fn(&[TokenWithSpan]) -> bool) -> Option<usize> {
    let mut depth = 0;
    (0..tokens.len()).find(|&at| {
        depth += i32::from(tokens[at].token == Token::LParen) - i32::from(tokens[at].token == Token::RParen);
        depth == 0 && starts(&tokens[at..])
    })
}

/// Parses the clause that `starts` finds, after its first word, and removes it.
fn take_clause<T: Default>(
    tokens: &mut Vec<TokenWithSpan>,
    starts: impl Fn(&[TokenWithSpan]) -> bool,
    parse: impl Fn(&mut Parser) -> Result<T>,
) -> Result<T> {
    let Some(start) = find_clause(tokens, starts) else { return Ok(T::default()) };
    let mut clause = parser(tokens[start + 1..].to_vec())?.parser;
    let parsed = parse(&mut clause)?;
    tokens.drain(start..=start + clause.index());
    Ok(parsed)
}

fn take_table_clauses(tokens: &mut Vec<TokenWithSpan>) -> Result<(Vec<String>, Options)> {
    let distributed = |rest: &[TokenWithSpan]| {
        is_word(rest.first(), "distributed") && ["by", "randomly"].iter().any(|word| is_word(rest.get(1), word))
    };
    let columns = take_clause(tokens, distributed, |clause| match is_word(Some(&clause.next_token()), "by") {
        true => column_names(clause, IsOptional::Mandatory),
        false => Ok(Vec::new()),
    })?;
    let with = |rest: &[TokenWithSpan]| {
        is_word(rest.first(), "with") && rest.get(1).is_some_and(|next| next.token == Token::LParen)
    };
    Ok((columns, take_clause(tokens, with, options)?))
}

fn column_names(parser: &mut Parser, optional: IsOptional) -> Result<Vec<String>> {
    Ok(parser.parse_parenthesized_column_list(optional, false)?.iter().map(normalize).collect())
}

fn options(parser: &mut Parser) -> Result<Options> {
    parser.expect_token(&Token::LParen)?;
    let options = parser.parse_comma_separated(|parser| {
        let name = parser.parse_identifier()?.value.to_ascii_lowercase();
        let has_value =
            parser.consume_token(&Token::Eq) || !matches!(parser.peek_token_ref().token, Token::Comma | Token::RParen);
        Ok((name, has_value.then(|| plain_value(parser)).transpose()?))
    })?;
    parser.expect_token(&Token::RParen)?;
    Ok(options)
}

fn plain_value(parser: &mut Parser) -> Result<String, ParserError> {
    let sign = if parser.consume_token(&Token::Minus) { "-" } else { "" };
    let token = parser.next_token();
    match token.token {
        Token::Word(word) => Ok(word.value),
        Token::Number(text, _) | Token::SingleQuotedString(text) => Ok(format!("{sign}{text}")),
        _ => parser.expected("a value", token),
    }
}

fn create_view(parser: &mut Parser, offsets: &mut Offsets, end: Location) -> Result<Statement> {
    parser.expect_keyword_is(Keyword::CREATE)?;
    let or_replace = parser.parse_keywords(&[Keyword::OR, Keyword::REPLACE]);
    parser.expect_keyword_is(Keyword::VIEW)?;
    let if_not_exists = parser.parse_keywords(&[Keyword::IF, Keyword::NOT, Keyword::EXISTS]);
    let (name, columns) = (parser.parse_object_name(false)?, column_names(parser, IsOptional::Optional)?);
    let options = if parser.parse_keyword(Keyword::WITH) { options(parser)? } else { Vec::new() };
    parser.expect_keyword_is(Keyword::AS)?;
    let (start, query) = (parser.peek_token_ref().span.start, parser.parse_query()?);
    let sql = offsets.sql[offsets.of(start)..offsets.of(end)].to_owned();
    Ok(Statement::CreateView(Box::new(CreateView { name, columns, or_replace, if_not_exists, options, query, sql })))
}

fn copy_from(parser: &mut Parser) -> Result<Statement> {
    parser.expect_keyword_is(Keyword::COPY)?;
    let table = parser.parse_object_name(false)?;
    parser.expect_keyword_is(Keyword::FROM)?;
    let Token::SingleQuotedString(location) = parser.next_token().token else {
        refuse!("COPY … FROM takes a file, folder, glob or URL in single quotes")
    };
    let has_options = parser.parse_keyword(Keyword::WITH) || parser.peek_token_ref().token == Token::LParen;
    Ok(Statement::CopyFrom(CopyFrom {
        table,
        location,
        options: if has_options { options(parser)? } else { Vec::new() },
    }))
}

fn setting_name(parser: &mut Parser) -> Result<String> {
    if parser.parse_keywords(&[Keyword::TIME, Keyword::ZONE]) {
        return Ok("timezone".into());
    }
    Ok(parser.parse_object_name(false)?.to_string().to_ascii_lowercase())
}

fn set(parser: &mut Parser) -> Result<Statement> {
    if parser.parse_one_of_keywords(&[Keyword::SESSION, Keyword::LOCAL]) == Some(Keyword::LOCAL) {
        refuse!("SET LOCAL is not supported; use SET");
    }
    let name = setting_name(parser)?;
    let _ = parser.consume_token(&Token::Eq) || parser.parse_keyword(Keyword::TO);
    let value = if parser.parse_keyword(Keyword::DEFAULT) { None } else { Some(plain_value(parser)?) };
    Ok(Statement::Set { name, value })
}

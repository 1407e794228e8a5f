//! Text to statements. Clauses that sqlparser lacks are taken out of the token list before it runs.

mod alter;
mod copy;
mod table;
mod text;

use datafusion::sql::parser::{DFParser, DFParserBuilder, Statement as DataFusionStatement};
use datafusion::sql::sqlparser::ast::{self, Ident, ObjectName};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{IsOptional, Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

pub use self::alter::{Alter, AlterStep, Job};
pub use self::copy::{ClientCopy, CopyFrom};
pub use self::table::{CreateTable, PartitionBy, TableClauses};
use self::text::Offsets;
pub use self::text::{complete_statements, locate, parameters_in};
use super::limits;
use crate::error::{Result, refuse};

#[derive(Clone, Debug)]
pub enum Statement {
    CreateTable(Box<CreateTable>),
    CreateView(Box<CreateView>),
    CreateExtension(String),
    Alter(Alter),
    /// With no names, of everything.
    Maintain {
        job: Job,
        names: Vec<ObjectName>,
    },
    CopyFrom(Box<CopyFrom>),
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

/// Refuses SQL that is too long or too deeply nested to be parsed and planned safely.
pub fn check_limits(sql: &str) -> Result<()> {
    limits::check_size(sql)?;
    limits::check_shape(&tokenize(sql)?)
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

/// Reads the next token if it is this word, which need not be one of sqlparser's keywords.
fn take_word(parser: &mut Parser, text: &str) -> bool {
    is_word(Some(parser.peek_token_ref()), text).then(|| parser.advance_token()).is_some()
}

/// Parses `[(columns)] DO NOTHING | DO UPDATE SET …`, with or without `ON CONFLICT` before it.
pub fn parse_on_conflict(sql: &str) -> Result<Option<ast::OnInsert>> {
    limits::check_size(sql)?;
    let tokens = tokenize(sql)?;
    limits::check_shape(&tokens)?;
    on_conflict(if is_word(tokens.first(), "on") { tokens } else { [tokenize("ON CONFLICT")?, tokens].concat() })
}

/// sqlparser reads the clause only as the end of an `INSERT`.
fn on_conflict(clause: Vec<TokenWithSpan>) -> Result<Option<ast::OnInsert>> {
    let mut parser = parser([tokenize("INSERT INTO t VALUES (1)")?, clause].concat())?.parser;
    match parser.parse_statement()? {
        ast::Statement::Insert(ast::Insert { on, returning: None, .. })
            if parser.peek_token_ref().token == Token::EOF =>
        {
            Ok(on)
        }
        _ => Ok(parser.expected("the end of the ON CONFLICT clause", parser.peek_token())?),
    }
}

/// sqlparser's generic dialect has no `INSERT INTO t AS alias`, so `ON CONFLICT` is given the table's own name.
fn resolve_insert_alias(tokens: &mut Vec<TokenWithSpan>) {
    let Some(insert) = find_clause(tokens, |rest| is_word(rest.first(), "insert") && is_word(rest.get(1), "into"))
    else {
        return;
    };
    let is_period = |token: Option<&TokenWithSpan>| token.is_some_and(|token| token.token == Token::Period);
    let Some(name) = (insert + 2..tokens.len()).step_by(2).find(|at| !is_period(tokens.get(at + 1))) else { return };
    let ident = |token: &TokenWithSpan| {
        if let Token::Word(word) = &token.token { Some(normalize(&word.to_ident(token.span))) } else { None }
    };
    let Some(alias) = tokens.get(name + 2).and_then(ident).filter(|_| is_word(tokens.get(name + 1), "as")) else {
        return;
    };
    tokens.drain(name + 1..=name + 2);
    let clause = find_clause(tokens, |rest| is_word(rest.first(), "on") && is_word(rest.get(1), "conflict"))
        .unwrap_or(tokens.len());
    for at in clause..tokens.len() {
        if ident(&tokens[at]).as_ref() == Some(&alias) && is_period(tokens.get(at + 1)) {
            tokens[at].token = tokens[name].token.clone();
        }
    }
}

fn parse_one(mut tokens: Vec<TokenWithSpan>, offsets: &mut Offsets) -> Result<Statement> {
    limits::check_shape(&tokens)?;
    let creates = |what| {
        is_word(tokens.first(), "create") && is_word(tokens.get(if is_word(tokens.get(1), "or") { 3 } else { 1 }), what)
    };
    let (creates_table, creates_view, creates_extension) = (creates("table"), creates("view"), creates("extension"));
    if creates("materialized") {
        refuse!(
            "there are no materialized views; use CREATE VIEW name WITH (CONTINUOUS) AS SELECT …, which is always current"
        );
    }
    if is_word(tokens.first(), "explain")
        && ["vacuum", "rebuild", "alter", "truncate"].iter().any(|word| {
            is_word(
                tokens[1..].iter().find(|token| !is_word(Some(token), "analyze") && !is_word(Some(token), "verbose")),
                word,
            )
        })
    {
        refuse!("EXPLAIN takes a query, INSERT, UPDATE or DELETE");
    }
    let copies_from =
        is_word(tokens.first(), "copy") && find_clause(&tokens, |rest| is_word(rest.first(), "from")).is_some();
    let clauses = if creates_table { table::take_clauses(&mut tokens)? } else { Default::default() };
    let conflict_clause = copies_from
        .then(|| find_clause(&tokens, |rest| is_word(rest.first(), "on")))
        .flatten()
        .map(|start| tokens.split_off(start));
    resolve_insert_alias(&mut tokens);
    let end = tokens.last().map_or(Location::empty(), |token| token.span.end);
    let mut sql = parser(tokens)?;
    let statement = if creates_view {
        create_view(&mut sql.parser, offsets, end)?
    } else if copies_from {
        copy::copy_from(&mut sql.parser, conflict_clause.map(on_conflict).transpose()?.flatten())?
    } else if creates_extension {
        let ast::Statement::CreateExtension(extension) = sql.parser.parse_statement()? else {
            refuse!("expected CREATE EXTENSION name")
        };
        Statement::CreateExtension(normalize(&extension.name))
    } else if sql.parser.parse_keyword(Keyword::ALTER) {
        alter::alter(&mut sql.parser)?
    } else if let Some(statement) = alter::maintain(&mut sql.parser)? {
        statement
    } else if sql.parser.parse_keyword(Keyword::SET) {
        set(&mut sql.parser)?
    } else if sql.parser.parse_keyword(Keyword::RESET) {
        Statement::Set { name: setting_name(&mut sql.parser)?, value: None }
    } else {
        match sql.parse_statement()? {
            DataFusionStatement::Statement(statement) => match *statement {
                ast::Statement::CreateTable(ast) => Statement::CreateTable(Box::new(CreateTable { ast, clauses })),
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
    let _ = parser.parse_keyword(Keyword::INTERVAL);
    let token = parser.next_token();
    match token.token {
        Token::Word(word) => Ok(word.value),
        Token::Number(text, _) | Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => {
            Ok(format!("{sign}{text}"))
        }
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

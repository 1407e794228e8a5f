//! The clauses of `CREATE TABLE` that sqlparser lacks, or reads another way.

use datafusion::sql::sqlparser::ast::{self, Expr, OrderByExpr};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{IsOptional, Parser};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{Options, column_names, find_clause, is_word, normalize, options, parser, take_word};
use crate::error::{Result, refuse};

#[derive(Clone, Debug)]
pub struct CreateTable {
    pub ast: ast::CreateTable,
    pub clauses: TableClauses,
}

#[derive(Clone, Debug, Default)]
pub struct TableClauses {
    pub distributed_by: Vec<String>,
    pub options: Options,
    pub order_by: Vec<OrderByExpr>,
    pub partition_by: Option<PartitionBy>,
    /// The storage engine named by `USING`.
    pub using: Option<String>,
    /// Whether a column had YMatrix's `ENCODING (…)`.
    pub has_encodings: bool,
}

#[derive(Clone, Debug)]
pub struct PartitionBy {
    pub column: String,
    pub start: Option<Expr>,
    /// With whether it is inclusive.
    pub end: Option<(Expr, bool)>,
    pub every: Expr,
    pub has_default: bool,
}

/// Parses the clause that `starts` finds, after its first word, and removes it.
fn take_clause<T>(
    tokens: &mut Vec<TokenWithSpan>,
    starts: impl Fn(&[TokenWithSpan]) -> bool,
    parse: impl Fn(&mut Parser) -> Result<T>,
) -> Result<Option<T>> {
    let Some(start) = find_clause(tokens, starts) else { return Ok(None) };
    let mut clause = parser(tokens[start + 1..].to_vec())?.parser;
    let parsed = parse(&mut clause)?;
    tokens.drain(start..=(start + clause.index()).min(tokens.len() - 1));
    Ok(Some(parsed))
}

fn words(first: &'static str, second: &'static str) -> impl Fn(&[TokenWithSpan]) -> bool {
    move |rest| is_word(rest.first(), first) && is_word(rest.get(1), second)
}

fn opens_list(word: &'static str) -> impl Fn(&[TokenWithSpan]) -> bool {
    move |rest| is_word(rest.first(), word) && rest.get(1).is_some_and(|next| next.token == Token::LParen)
}

pub(super) fn take_clauses(tokens: &mut Vec<TokenWithSpan>) -> Result<TableClauses> {
    let distributed = |rest: &[TokenWithSpan]| {
        ["by", "randomly", "replicated"].into_iter().any(|how| words("distributed", how)(rest))
    };
    let distributed_by = take_clause(tokens, distributed, |clause| match is_word(Some(&clause.next_token()), "by") {
        true => column_names(clause, IsOptional::Mandatory),
        false => Ok(Vec::new()),
    })?;
    let options = take_clause(tokens, opens_list("with"), options)?;
    let partition_by = take_clause(tokens, words("partition", "by"), partition_by)?;
    // After AS, these words belong to the query.
    let query = tokens.split_off(find_clause(tokens, |rest| is_word(rest.first(), "as")).unwrap_or(tokens.len()));
    let using = take_clause(
        tokens,
        |rest| is_word(rest.first(), "using"),
        |clause| Ok(normalize(&clause.parse_identifier()?)),
    )?;
    let order_by = take_clause(tokens, words("order", "by"), |clause| {
        clause.expect_keyword_is(Keyword::BY)?;
        let is_bracketed = clause.consume_token(&Token::LParen);
        let keys = clause.parse_comma_separated(Parser::parse_order_by_expr)?;
        is_bracketed.then(|| clause.expect_token(&Token::RParen)).transpose()?;
        Ok(keys)
    })?;
    let mut has_encodings = false;
    while let Some(start) = (0..tokens.len())
        .find(|&at| opens_list("encoding")(&tokens[at..]) && !is_word(tokens.get(at.wrapping_sub(1)), "table"))
    {
        let length = find_clause(&tokens[start..], |rest| rest[0].token == Token::RParen).unwrap_or_default();
        tokens.drain(start..=start + length);
        has_encodings = true;
    }
    // The generic dialect takes a column with one of these names for MySQL's index.
    for at in 1..tokens.len() {
        let name = ["index", "key", "fulltext", "spatial"].into_iter().find(|name| is_word(tokens.get(at), name));
        if let Some(name) = name.filter(|_| matches!(tokens[at - 1].token, Token::LParen | Token::Comma)) {
            tokens[at].token = Token::make_word(name, Some('"'));
        }
    }
    tokens.extend(query);
    Ok(TableClauses {
        distributed_by: distributed_by.unwrap_or_default(),
        options: options.unwrap_or_default(),
        order_by: order_by.unwrap_or_default(),
        partition_by,
        using,
        has_encodings,
    })
}

fn partition_by(clause: &mut Parser) -> Result<PartitionBy> {
    const FORM: &str =
        "partitions are ranges of one column, made on demand: PARTITION BY RANGE (ts) (EVERY (INTERVAL '1 day'))";
    clause.expect_keyword_is(Keyword::BY)?;
    let columns =
        if clause.parse_keyword(Keyword::RANGE) { column_names(clause, IsOptional::Mandatory).ok() } else { None };
    let (Some([column]), true) = (columns.as_deref(), clause.consume_token(&Token::LParen)) else { refuse!("{FORM}") };
    let value_of = |clause: &mut Parser, word: &str| take_word(clause, word).then(|| clause.parse_expr()).transpose();
    let start = value_of(clause, "start")?;
    take_word(clause, "inclusive");
    let end = value_of(clause, "end")?.map(|end| (end, take_word(clause, "inclusive")));
    if end.is_some() {
        take_word(clause, "exclusive");
    }
    let Some(every) = value_of(clause, "every")? else { refuse!("{FORM}") };
    let has_default = clause.consume_token(&Token::Comma);
    if has_default
        && !(clause.parse_keywords(&[Keyword::DEFAULT, Keyword::PARTITION]) && clause.parse_identifier().is_ok())
    {
        refuse!("{FORM}");
    }
    clause.expect_token(&Token::RParen)?;
    Ok(PartitionBy { column: column.clone(), start, end, every, has_default })
}

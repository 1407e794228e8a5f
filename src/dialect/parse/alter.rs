//! `ALTER`, and the maintenance statements.

use datafusion::sql::sqlparser::ast::{ColumnDef, Expr, ObjectName};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

use super::{Options, Statement, normalize, options, take_word};
use crate::error::{Result, refuse};

#[derive(Clone, Debug)]
pub struct Alter {
    pub is_view: bool,
    pub name: ObjectName,
    pub if_exists: bool,
    pub steps: Vec<AlterStep>,
}

#[derive(Clone, Debug)]
pub enum AlterStep {
    AddColumn {
        column: Box<ColumnDef>,
        if_not_exists: bool,
    },
    DropColumn {
        name: String,
        if_exists: bool,
    },
    RenameColumn {
        from: String,
        to: String,
    },
    /// `RESET` gives options without values.
    Set(Options),
    DropPartitionsBefore(Box<Expr>),
    DiscardHistory(Option<Box<Expr>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Job {
    Analyze,
    Vacuum { full: bool, analyze: bool },
    Rebuild,
}

/// After the word `ALTER`.
pub(super) fn alter(parser: &mut Parser) -> Result<Statement> {
    let is_view = parser.expect_one_of_keywords(&[Keyword::TABLE, Keyword::VIEW])? == Keyword::VIEW;
    let if_exists = parser.parse_keywords(&[Keyword::IF, Keyword::EXISTS]);
    let name = parser.parse_object_name(false)?;
    let mut steps = vec![step(parser, is_view)?];
    while parser.consume_token(&Token::Comma) {
        steps.push(step(parser, is_view)?);
    }
    Ok(Statement::Alter(Alter { is_view, name, if_exists, steps }))
}

fn step(parser: &mut Parser, is_view: bool) -> Result<AlterStep> {
    let word = parser.parse_identifier()?.value.to_ascii_lowercase();
    let has_options = parser.peek_token_ref().token == Token::LParen;
    let is_of_column = |parser: &mut Parser| {
        use Keyword::*;
        parser.parse_keyword(COLUMN)
            || ![CONSTRAINT, PRIMARY, UNIQUE, FOREIGN, CHECK, PARTITION, TO]
                .into_iter()
                .any(|other| parser.peek_keyword(other))
    };
    Ok(match (word.as_str(), is_view) {
        ("set" | "reset", _) if has_options => {
            let options = options(parser)?;
            if let Some((name, _)) = options.iter().find(|(_, value)| value.is_some() != (word == "set")) {
                refuse!("write SET ({name} = value) or RESET ({name})");
            }
            AlterStep::Set(options)
        }
        ("discard", true) if take_word(parser, "history") => AlterStep::DiscardHistory(
            parser.parse_keyword(Keyword::WHERE).then(|| parser.parse_expr()).transpose()?.map(Box::new),
        ),
        (_, true) => refuse!("ALTER VIEW takes DISCARD HISTORY [WHERE …], SET (retention = …) and RESET (retention)"),
        ("drop", _) if parser.parse_keywords(&[Keyword::PARTITIONS, Keyword::BEFORE]) => {
            AlterStep::DropPartitionsBefore(Box::new(parser.parse_expr()?))
        }
        ("add", _) if is_of_column(parser) => {
            let if_not_exists = parser.parse_keywords(&[Keyword::IF, Keyword::NOT, Keyword::EXISTS]);
            AlterStep::AddColumn { column: Box::new(parser.parse_column_def()?), if_not_exists }
        }
        ("drop", _) if is_of_column(parser) => {
            let if_exists = parser.parse_keywords(&[Keyword::IF, Keyword::EXISTS]);
            let name = normalize(&parser.parse_identifier()?);
            if parser.parse_one_of_keywords(&[Keyword::RESTRICT, Keyword::CASCADE]) == Some(Keyword::CASCADE) {
                refuse!("DROP COLUMN has no CASCADE; drop the views that use {name} first");
            }
            AlterStep::DropColumn { name, if_exists }
        }
        ("rename", _) if is_of_column(parser) => {
            let from = normalize(&parser.parse_identifier()?);
            parser.expect_keyword_is(Keyword::TO)?;
            AlterStep::RenameColumn { from, to: normalize(&parser.parse_identifier()?) }
        }
        _ => refuse!(
            "ALTER TABLE takes ADD COLUMN, DROP COLUMN, RENAME COLUMN, DROP PARTITIONS BEFORE, SET (retention = …) and RESET (retention)"
        ),
    })
}

/// `None`, with nothing read, if the statement is of another kind.
pub(super) fn maintain(parser: &mut Parser) -> Result<Option<Statement>> {
    let job = if take_word(parser, "analyze") {
        let _ = parser.parse_keyword(Keyword::TABLE);
        Job::Analyze
    } else if take_word(parser, "vacuum") {
        let (mut full, mut analyze) = (take_word(parser, "full"), take_word(parser, "analyze"));
        if parser.peek_token_ref().token == Token::LParen {
            for (option, value) in options(parser)? {
                match (option.as_str(), value) {
                    ("full", None) => full = true,
                    ("analyze", None) => analyze = true,
                    _ => refuse!("VACUUM takes FULL and ANALYZE"),
                }
            }
        }
        Job::Vacuum { full, analyze }
    } else if take_word(parser, "rebuild") {
        parser.expect_keyword_is(Keyword::VIEW)?;
        Job::Rebuild
    } else {
        return Ok(None);
    };
    let is_for_all = job != Job::Rebuild && parser.peek_token_ref().token == Token::EOF;
    let names =
        if is_for_all { Vec::new() } else { parser.parse_comma_separated(|parser| parser.parse_object_name(false))? };
    Ok(Some(Statement::Maintain { job, names }))
}

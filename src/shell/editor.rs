//! What the line editor knows of SQL: when a statement is whole, its colours, and its completions.

use std::borrow::Cow;

use console::style;
use itertools::Itertools;
use runfold::{Database, complete_statements};
use rustyline::completion::{Completer, FilenameCompleter};
use rustyline::highlight::{CmdKind, Highlighter};
use rustyline::hint::Hinter;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Context, Helper};

use crate::commands::{NAMES, is_command};
use crate::describe::{rows_of, spelled};

const KEYWORDS: &str = "ADD ALL ALTER ANALYZE AND APPEND_ONLY AS ASC BEFORE BEGIN BETWEEN BIGINT BOOLEAN BY CASCADE CASE \
    CAST COLUMN COMMIT CONFLICT CONTINUOUS COPY CREATE CROSS DATE DECIMAL DEFAULT DELETE DESC DESCRIBE DISCARD DISTINCT \
    DISTRIBUTED DO DOUBLE DROP ELSE END EVERY EXCEPT EXISTS EXPLAIN FALSE FILTER FROM FULL GROUP HAVING HISTORY IF ILIKE IN \
    INNER INSERT INT INTERSECT INTERVAL INTO IS JOIN KEY LEFT LIKE LIMIT NOT NOTHING NULL OFFSET ON OR ORDER OVER PARTITION \
    PARTITIONS PRIMARY RANGE REBUILD RENAME REPLACE RIGHT ROLLBACK ROLLUP SELECT SET SHOW TABLE TEXT THEN TIMESTAMP \
    TIMESTAMPTZ TO TRUE TRUNCATE UNION UPDATE USING VACUUM VALUES VIEW WHEN WHERE WITH";
const BEFORE_RELATION: [&str; 11] =
    ["from", "join", "into", "update", "table", "view", "copy", "truncate", "vacuum", "describe", "\\d"];

pub struct Editor(pub Database);

fn is_word_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

impl Editor {
    /// Each table or view with each of its columns, as they are now.
    fn columns(&self) -> Vec<Vec<String>> {
        let sql = "SELECT table_schema, table_name, column_name FROM information_schema.columns";
        let wait = || tokio::runtime::Handle::current().block_on(rows_of(&self.0.session(), sql));
        tokio::task::block_in_place(wait).unwrap_or_default()
    }
}

impl Completer for Editor {
    type Candidate = String;

    fn complete(&self, line: &str, cursor: usize, _: &Context<'_>) -> rustyline::Result<(usize, Vec<String>)> {
        let before = line[..cursor].trim_end_matches(|character| is_word_character(character) || character == '"');
        let (word, previous) = (&line[before.len()..cursor], before.split_whitespace().next_back().unwrap_or_default());
        if before.trim_start() == "\\" {
            return Ok((
                before.len(),
                NAMES.iter().filter(|name| name.starts_with(word)).map(|name| name.to_string()).collect(),
            ));
        }
        if before.starts_with("\\i ") || before.matches('\'').count() % 2 == 1 {
            let (start, paths) = FilenameCompleter::new().complete_path(line, cursor)?;
            return Ok((start, paths.into_iter().map(|path| path.replacement).collect()));
        }
        let (columns, words) = (self.columns(), line.split(|character| !is_word_character(character)).collect_vec());
        let schema = if before.ends_with("system.") { "system" } else { "public" };
        let is_mentioned = |row: &&Vec<String>| words.iter().any(|word| word.eq_ignore_ascii_case(&row[1]));
        let mut names = columns.iter().filter(|row| row[0] == schema).map(|row| spelled(&row[1])).collect_vec();
        if schema == "public" && !BEFORE_RELATION.contains(&previous.to_lowercase().as_str()) {
            let names_a_table = columns.iter().any(|row| is_mentioned(&row));
            let in_reach =
                columns.iter().filter(|row| if names_a_table { is_mentioned(row) } else { row[0] == schema });
            names.extend(in_reach.map(|row| spelled(&row[2])));
            let in_case =
                |keyword: &str| if word.contains(char::is_lowercase) { keyword.to_lowercase() } else { keyword.into() };
            names.extend(KEYWORDS.split_whitespace().filter(|_| !before.ends_with('.')).map(in_case));
        }
        let typed = word.trim_start_matches('"').to_lowercase();
        names.retain(|name| name.trim_start_matches('"').to_lowercase().starts_with(&typed));
        Ok((before.len(), names.into_iter().sorted().dedup().collect()))
    }
}

impl Highlighter for Editor {
    fn highlight<'a>(&self, line: &'a str, _: usize) -> Cow<'a, str> {
        if !console::colors_enabled() || is_command(line) {
            return line.into();
        }
        let (mut coloured, mut rest) = (String::new(), line);
        while let Some(first) = rest.chars().next() {
            let through =
                |start: usize, end: &str| rest[start..].find(end).map_or(rest.len(), |at| start + at + end.len());
            let length = match first {
                '\'' | '"' => through(1, &rest[..1]),
                _ if rest.starts_with("--") => through(2, "\n"),
                _ if is_word_character(first) => rest.find(|next| !is_word_character(next)).unwrap_or(rest.len()),
                _ => first.len_utf8(),
            };
            let token = style(&rest[..length]);
            let token = match first {
                '\'' => token.green(),
                '0'..='9' => token.yellow(),
                _ if rest.starts_with("--") => token.dim(),
                _ if KEYWORDS.split_whitespace().any(|word| word.eq_ignore_ascii_case(&rest[..length])) => token.cyan(),
                _ => token,
            };
            coloured += &token.to_string();
            rest = &rest[length..];
        }
        coloured.into()
    }

    fn highlight_char(&self, _: &str, _: usize, kind: CmdKind) -> bool {
        kind != CmdKind::MoveCursor && console::colors_enabled()
    }
}

impl Validator for Editor {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let rest = complete_statements(context.input()).1;
        let is_whole = is_command(context.input()) || rest.is_empty() || is_command(rest);
        Ok(if is_whole { ValidationResult::Valid(None) } else { ValidationResult::Incomplete })
    }
}

impl Hinter for Editor {
    type Hint = String;
}

impl Helper for Editor {}

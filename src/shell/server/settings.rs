//! The settings that PostgreSQL's clients set and ask for. The rest are the session's own.

use std::collections::BTreeMap;

use itertools::Itertools;
use runfold::Session;
use runfold::datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use runfold::datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use super::wire::{Failure, NOT_SUPPORTED, Result};
use crate::describe::{literal, quoted};

/// The release whose catalog is imitated.
pub const VERSION: &str = concat!("17.0 (Runfold ", env!("CARGO_PKG_VERSION"), ")");

enum Rule {
    /// The server's own, which clients are told at the start.
    Fixed,
    /// It may be set only to a value that has one of these words, and so means what its default does.
    Meaning(&'static [&'static str]),
    /// No value changes a result.
    Any,
    /// The session checks it and acts on it.
    Session,
}

const KNOWN: [(&str, &str, Rule); 21] = [
    ("server_version", VERSION, Rule::Fixed),
    ("server_version_num", "170000", Rule::Fixed),
    ("server_encoding", "UTF8", Rule::Fixed),
    ("integer_datetimes", "on", Rule::Fixed),
    ("max_identifier_length", "63", Rule::Fixed),
    ("in_hot_standby", "off", Rule::Fixed),
    ("default_table_access_method", "heap", Rule::Fixed),
    ("client_encoding", "UTF8", Rule::Meaning(&["utf8", "utf-8", "utf_8", "unicode", "sql_ascii"])),
    ("DateStyle", "ISO, MDY", Rule::Meaning(&["iso"])),
    ("IntervalStyle", "postgres", Rule::Meaning(&["postgres"])),
    ("standard_conforming_strings", "on", Rule::Meaning(&["on"])),
    ("bytea_output", "hex", Rule::Meaning(&["hex"])),
    ("search_path", "public", Rule::Meaning(&["public"])),
    ("transaction_isolation", "repeatable read", Rule::Meaning(&["read"])),
    ("default_transaction_isolation", "repeatable read", Rule::Meaning(&["read"])),
    ("default_transaction_read_only", "off", Rule::Meaning(&["off"])),
    ("application_name", "", Rule::Any),
    ("extra_float_digits", "1", Rule::Any),
    ("client_min_messages", "notice", Rule::Any),
    ("TimeZone", "UTC", Rule::Session),
    ("statement_timeout", "0", Rule::Session),
];
const REPORTED: [&str; 11] = [
    "server_version",
    "server_encoding",
    "client_encoding",
    "integer_datetimes",
    "in_hot_standby",
    "default_transaction_read_only",
    "DateStyle",
    "IntervalStyle",
    "standard_conforming_strings",
    "application_name",
    "TimeZone",
];

fn known(name: &str) -> Option<&'static (&'static str, &'static str, Rule)> {
    KNOWN.iter().find(|(known, ..)| known.eq_ignore_ascii_case(name))
}

/// A statement's words, strings and numbers, after its first word.
pub fn words_of(sql: &str) -> Vec<String> {
    let text = |token| match token {
        Token::Word(word) if word.quote_style.is_none() => Some(word.value.to_lowercase()),
        Token::Word(word) => Some(word.value),
        Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) | Token::Number(text, _) => Some(text),
        Token::Minus | Token::Period => Some(token.to_string()),
        _ => None,
    };
    Tokenizer::new(&PostgreSqlDialect {}, sql)
        .tokenize()
        .unwrap_or_default()
        .into_iter()
        .filter_map(text)
        .skip(1)
        .collect()
}

/// The known setting that a `SET`, `RESET` or `SHOW` names, and the words after it.
fn named<'a>(words: &'a [&'a str]) -> Option<(&'static str, &'a [&'a str])> {
    match words {
        ["session" | "local", rest @ ..] => named(rest),
        ["time", "zone", rest @ ..] => Some(("TimeZone", rest)),
        ["names", rest @ ..] => Some(("client_encoding", rest)),
        ["transaction", "isolation", "level", rest @ ..]
        | ["characteristics", "as", "transaction", "isolation", "level", rest @ ..] => {
            Some(("transaction_isolation", rest)).filter(|_| !rest.contains(&"only"))
        }
        [name, "to", rest @ ..] | [name, rest @ ..] => Some((known(name)?.0, rest)),
        [] => None,
    }
}

#[derive(Clone)]
pub struct Settings {
    pub user: String,
    values: Values,
}

type Values = BTreeMap<&'static str, String>;

/// What the settings are to be when the open transaction ends.
pub struct SettingsAfter {
    pub commit: Values,
    pub rollback: Values,
}

impl Settings {
    /// Applies what a client sent with its name.
    pub async fn at_startup(session: &Session, parameters: &BTreeMap<String, String>) -> Result<Self> {
        let values = KNOWN.iter().map(|(name, default, _)| (*name, default.to_string())).collect();
        let mut settings = Self { user: parameters.get("user").cloned().unwrap_or_default(), values };
        let options = parameters.get("options").into_iter().flat_map(|options| options.split_whitespace());
        let options =
            options.filter_map(|option| option.trim_start_matches("-c").trim_start_matches("--").split_once('='));
        let direct =
            parameters.iter().map(|(name, value)| (&name[..], &value[..])).filter(|(name, _)| known(name).is_some());
        for (name, value) in direct.chain(options).collect_vec() {
            settings.set(session, name, Some(value)).await?;
        }
        Ok(settings)
    }

    pub fn all(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(name, value)| (*name, &value[..]))
    }

    /// Those that a client is told of whenever they change.
    pub fn reported(&self) -> impl Iterator<Item = (String, String)> {
        REPORTED.into_iter().map(|name| (name.to_owned(), self.values[name].clone()))
    }

    /// Without a value, it goes back to the default.
    async fn set(&mut self, session: &Session, name: &str, value: Option<&str>) -> Result {
        let Some((name, default, rule)) = known(name) else {
            return Err(Failure::new(NOT_SUPPORTED, format!("{} can't be set when connecting", quoted(name))));
        };
        let value = value.unwrap_or(default);
        let has = |word: &&str| value.split([' ', ',', '"', '\'']).any(|own| own.eq_ignore_ascii_case(word));
        match rule {
            Rule::Meaning(words) if words.iter().any(has) => return Ok(()),
            Rule::Fixed | Rule::Meaning(_) => {
                return Err(Failure::new(NOT_SUPPORTED, format!("{name} is always '{default}' in Runfold")));
            }
            Rule::Any => {}
            Rule::Session => _ = session.execute(&format!("SET {name} = {}", literal(value))).await?,
        }
        self.values.insert(name, value.to_owned());
        Ok(())
    }

    /// Carries out a `SET` or `RESET`. Returns false if it names none of these settings.
    pub async fn change(&mut self, session: &Session, sql: &str, after: Option<&mut SettingsAfter>) -> Result<bool> {
        let words = words_of(sql);
        let words = words.iter().map(String::as_str).collect_vec();
        let Some((name, value)) = named(&words) else { return Ok(false) };
        let value = (!matches!(value, [] | ["default" | "local"])).then(|| value.join(" ").replace("- ", "-"));
        let is_local = words[0] == "local";
        // Outside a transaction, a local setting ends with its own statement.
        if !is_local || after.is_some() {
            self.set(session, name, value.as_deref()).await?;
        }
        if let Some(after) = after.filter(|_| !is_local) {
            after.commit.insert(name, self.values[name].clone());
        }
        Ok(true)
    }

    pub fn kept(&self) -> SettingsAfter {
        SettingsAfter { commit: self.values.clone(), rollback: self.values.clone() }
    }

    pub async fn restore(&mut self, session: &Session, values: &Values) -> Result {
        for (name, value) in values {
            if self.values[name] != *value {
                self.set(session, name, Some(value)).await?;
            }
        }
        Ok(())
    }

    /// The name and value that a `SHOW` asks for, if it is one of these settings.
    pub fn show(&self, sql: &str) -> Option<(&'static str, &str)> {
        let words = words_of(sql);
        let name = named(&words.iter().map(String::as_str).collect_vec())?.0;
        Some((name, &self.values[name]))
    }
}

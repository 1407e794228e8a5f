//! The extended query protocol: prepared statements and portals.
//!
//! Binding writes each parameter into the SQL as a literal. The statement is then planned as any other,
//! so its filters prune, views answer it, and an insert takes the quick way for literals.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use pgwire::api::Type;
use pgwire::messages::PgWireBackendMessage as Backend;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{
    Bind, BindComplete, Close, CloseComplete, Describe, Execute, Parse, ParseComplete, TARGET_TYPE_BYTE_STATEMENT,
};
use pgwire::messages::response::EmptyQueryResponse;
use runfold::arrow::datatypes::SchemaRef;

use super::connection::{Connection, statements_of};
use super::parameters::{Value, sql_type};
use super::rows::{Rows, description, is_binary, wire_type};
use super::statement::{Reply, is_query, verb};
use super::wire::{Failure, OVER_LIMIT, PROTOCOL_VIOLATION, Result};

/// Of prepared statements, and of portals, on one connection.
const MAX_NAMED: usize = 10_000;

pub struct Prepared {
    sql: String,
    /// Where each parameter is, and its number.
    places: Vec<(Range<usize>, usize)>,
    /// As the client gave them.
    declared: Vec<Option<Type>>,
    /// The same, with those that their place decides.
    inferred: OnceLock<Vec<Option<Type>>>,
    /// What the client has been told that its rows are.
    promised: parking_lot::Mutex<Option<SchemaRef>>,
}

pub struct Portal {
    sql: String,
    promised: Option<SchemaRef>,
    formats: Vec<i16>,
    rows: Option<Rows>,
    has_run: bool,
}

impl Prepared {
    /// The SQL with each parameter, counted from 0, replaced.
    fn with(&self, spell: impl Fn(usize) -> String) -> Result<String> {
        let (mut sql, mut copied) = (String::with_capacity(2 * self.sql.len()), 0);
        for (place, number) in &self.places {
            sql.extend([&self.sql[copied..place.start], " ", &spell(number - 1), " "]);
            copied = place.end;
            if sql.len() > runfold::MAX_SQL_BYTES {
                let problem =
                    format!("with its parameters, the statement is over the limit of {} bytes", runfold::MAX_SQL_BYTES);
                return Err(Failure::new(OVER_LIMIT, problem));
            }
        }
        Ok(sql + &self.sql[copied..])
    }
}

fn check_room<T>(named: &std::collections::HashMap<String, T>, name: &str, what: &str, code: &str) -> Result {
    match named.len() {
        _ if !name.is_empty() && named.contains_key(name) => {
            Err(Failure::new(code, format!("{what} \"{name}\" already exists")))
        }
        MAX_NAMED.. => Err(Failure::new(OVER_LIMIT, format!("a connection has at most {MAX_NAMED} of each {what}"))),
        _ => Ok(()),
    }
}

impl Connection {
    fn statement(&self, name: Option<String>) -> Result<Arc<Prepared>> {
        let name = name.unwrap_or_default();
        self.statements
            .get(&name)
            .cloned()
            .ok_or_else(|| Failure::new("26000", format!("there is no prepared statement \"{name}\"")))
    }

    fn take_portal(&mut self, name: Option<String>) -> Result<(String, Portal)> {
        let name = name.unwrap_or_default();
        self.portals.remove_entry(&name).ok_or_else(|| Failure::new("34000", format!("there is no portal \"{name}\"")))
    }

    pub async fn parse(&mut self, message: Parse) -> Result {
        let name = message.name.unwrap_or_default();
        check_room(&self.statements, &name, "prepared statement", "42P05")?;
        let sql = match statements_of(&message.query)?[..] {
            [] => "",
            [only] => only,
            _ => return Err(Failure::new("42601", "a prepared statement is one statement, not several")),
        };
        // The parameters of a PREPARE are those of its own EXECUTE.
        let places = if verb(sql) == "PREPARE" { Vec::new() } else { runfold::parameters_in(sql)? };
        let mut declared: Vec<_> =
            message.type_oids.iter().map(|oid| Type::from_oid(*oid).filter(|known| *known != Type::UNKNOWN)).collect();
        declared.resize(places.iter().map(|(_, number)| *number).fold(declared.len(), usize::max), None);
        let prepared =
            Prepared { sql: sql.into(), places, declared, inferred: OnceLock::new(), promised: Default::default() };
        self.statements.insert(name, Arc::new(prepared));
        self.wire.send(Backend::ParseComplete(ParseComplete::new())).await
    }

    /// A parameter with no type is bound as a string, which takes the type of its place.
    async fn types_of<'a>(&self, statement: &'a Prepared) -> Result<&'a [Option<Type>]> {
        if let Some(known) = statement.inferred.get() {
            return Ok(known);
        }
        let mut types = statement.declared.clone();
        if types.contains(&None) {
            let typed = |at: usize| match types[at].as_ref().and_then(sql_type) {
                Some(name) => format!("CAST(${} AS {name})", at + 1),
                None => format!("${}", at + 1),
            };
            // What is wrong with the statement itself shows when it runs.
            let found = self.session.describe(&statement.with(typed)?).await.unwrap_or_default();
            for (number, data_type) in found.parameters {
                types.get_mut(number - 1).into_iter().for_each(|slot| _ = slot.get_or_insert(wire_type(&data_type)));
            }
        }
        Ok(statement.inferred.get_or_init(|| types))
    }

    pub async fn bind(&mut self, message: Bind) -> Result {
        let (statement, name) = (self.statement(message.statement_name)?, message.portal_name.unwrap_or_default());
        check_room(&self.portals, &name, "portal", "42P03")?;
        let (given, wanted) = (message.parameters.len(), statement.declared.len());
        if given != wanted || ![0, 1, given].contains(&message.parameter_format_codes.len()) {
            return Err(Failure::new(
                PROTOCOL_VIOLATION,
                format!("the statement takes {wanted} parameters, not {given}"),
            ));
        }
        // Finding types costs a plan. Words need none, and a table casts the text that is inserted.
        let is_insert = verb(&statement.sql) == "INSERT" && !statement.sql.to_ascii_uppercase().contains("SELECT");
        let needs_type = |at: usize| match message.parameters[at].as_deref() {
            _ if statement.declared[at].is_some() => false,
            _ if is_binary(&message.parameter_format_codes, at) => true,
            Some([b'{' | b'\\', ..]) => true,
            Some([b'-' | b'0'..=b'9', ..]) => !is_insert,
            _ => false,
        };
        let types = if (0..given).any(needs_type) { self.types_of(&statement).await? } else { &statement.declared };
        let literal = |at: usize| {
            let (bytes, of) = (message.parameters[at].as_deref(), types[at].as_ref().unwrap_or(&Type::TEXT));
            let literal = Value::read(bytes, of, is_binary(&message.parameter_format_codes, at))
                .and_then(|value| value.literal(of));
            literal.map_err(|problem| {
                Failure::new("22P02", format!("parameter ${} is not a valid {of}: {problem}", at + 1))
            })
        };
        let literals = (0..given).map(literal).collect::<Result<Vec<_>>>()?;
        let (sql, promised) = (statement.with(|at| literals[at].clone())?, statement.promised.lock().clone());
        self.portals.insert(
            name,
            Portal { sql, promised, formats: message.result_column_format_codes, rows: None, has_run: false },
        );
        self.wire.send(Backend::BindComplete(BindComplete::new())).await
    }

    pub async fn describe(&mut self, message: Describe) -> Result {
        let columns = if message.target_type == TARGET_TYPE_BYTE_STATEMENT {
            let statement = self.statement(message.name)?;
            let types = self.types_of(&statement).await?;
            let columns = match self.columns_of(&statement.with(|at| Value::stand_in(types[at].as_ref(), true))?).await
            {
                // Some functions take only constants that are not NULL.
                Err(_) if !types.is_empty() => {
                    self.columns_of(&statement.with(|at| Value::stand_in(types[at].as_ref(), false))?).await
                }
                columns => columns,
            }?;
            let oids = types.iter().map(|of| of.as_ref().unwrap_or(&Type::TEXT).oid()).collect();
            self.wire.send(Backend::ParameterDescription(ParameterDescription::new(oids))).await?;
            statement.promised.lock().clone_from(&columns);
            columns.map(|columns| description(&columns, &[]))
        } else {
            let (name, mut portal) = self.take_portal(message.name)?;
            if !portal.has_run && (is_query(&verb(&portal.sql)) || self.columns_of(&portal.sql).await?.is_some()) {
                self.start(&mut portal, false).await?;
            }
            let columns = portal.rows.as_ref().map(Rows::description);
            self.portals.insert(name, portal);
            columns
        };
        self.wire.send(columns.map_or(Backend::NoData(NoData::new()), Backend::RowDescription)).await
    }

    /// Gives the tag of a statement that has no rows.
    async fn start(&mut self, portal: &mut Portal, is_followed: bool) -> Result<Option<String>> {
        portal.has_run = true;
        Ok(match self.run(&portal.sql, is_followed).await? {
            Reply::Done(tag) => Some(tag),
            Reply::Rows(batches) => {
                portal.rows = Some(Rows::new(batches, portal.promised.take(), &portal.formats)?);
                None
            }
        })
    }

    pub async fn execute(&mut self, message: Execute) -> Result {
        let (name, mut portal) = self.take_portal(message.name)?;
        if portal.sql.is_empty() {
            return self.wire.send(Backend::EmptyQueryResponse(EmptyQueryResponse::new())).await;
        }
        if !portal.has_run {
            // The next thing that a COPY's client sends may be its rows, once it is asked for them.
            let is_followed = verb(&portal.sql) != "COPY" && !self.wire.is_sync_next().await?;
            if let Some(tag) = self.start(&mut portal, is_followed).await? {
                return self.complete(tag).await;
            }
        }
        if let Some(rows) = &mut portal.rows {
            self.send_rows(rows, message.max_rows.max(0) as usize).await?;
        }
        self.portals.insert(name, portal);
        Ok(())
    }

    pub async fn close(&mut self, message: Close) -> Result {
        let name = message.name.unwrap_or_default();
        if message.target_type == TARGET_TYPE_BYTE_STATEMENT {
            self.statements.remove(&name);
        } else {
            self.portals.remove(&name);
        }
        self.wire.send(Backend::CloseComplete(CloseComplete::new())).await
    }
}

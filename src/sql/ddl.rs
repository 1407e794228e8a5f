//! `CREATE` and `DROP`.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{RecordBatch, new_null_array};
use arrow::datatypes::{Field, Schema};
use datafusion::logical_expr::{DdlStatement, LogicalPlan};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, ColumnOption, ObjectName, ObjectType};

use super::{Context, Outcome, public_name, relation_name};
use crate::arrays::{batch_of, stable_hashes};
use crate::catalog::{ColumnDef, Id, PlainViewDef, QueryText, TableDef, stored_type};
use crate::dialect::{self, CreateTable, CreateView};
use crate::error::{Error, Result, refuse};
use crate::functions::session_zone;
use crate::storage::{Action, Relation, Snapshot, check_storable};
use crate::view::single_table;
use crate::write::{self, Destination, IngestExec, Transaction};

const DEFAULT_SEGMENTS: u16 = 8;
const MAX_SEGMENTS: u16 = 256;
const MAX_COLUMNS: usize = 1600;

/// A table of these columns with one segment and no defaults.
pub(super) fn table_def(name: &str, columns: &Schema) -> Result<TableDef> {
    if !(1..=MAX_COLUMNS).contains(&columns.fields().len()) {
        refuse!("a table has from 1 to {MAX_COLUMNS} columns");
    }
    let (mut fields, mut names) = (Vec::new(), HashSet::new());
    for field in columns.fields() {
        if !names.insert(field.name()) {
            refuse!("column {} appears more than once", field.name());
        }
        let data_type = stored_type(field.data_type());
        check_storable(&format!("column {}", field.name()), &data_type)?;
        fields.push(Field::new(field.name(), data_type, field.is_nullable()));
    }
    let columns = (0..fields.len() as u32).map(|id| ColumnDef { id, default: None }).collect();
    Ok(TableDef {
        id: Id::random(),
        name: name.to_owned(),
        schema: Arc::new(Schema::new(fields)),
        columns,
        distributed_by: Vec::new(),
        segments: 1,
    })
}

/// The same columns, all taking NULL: the rows that a table starts with promise nothing about later ones.
pub(super) fn nullable(schema: &Schema) -> Schema {
    Schema::new(schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true)).collect::<Vec<_>>())
}

fn distribute(table: &mut TableDef, create: &CreateTable) -> Result<()> {
    for name in &create.distributed_by {
        let Some((position, field)) = table.schema.fields().find(name) else {
            refuse!("DISTRIBUTED BY names {name}, which is not a column of {}", table.name)
        };
        stable_hashes(&[new_null_array(field.data_type(), 1)])?;
        table.distributed_by.push(table.columns[position].id);
        table.segments = DEFAULT_SEGMENTS;
    }
    for (option, value) in &create.options {
        table.segments = match (option.as_str(), value.as_deref().and_then(|value| value.parse().ok())) {
            ("segments", _) if table.distributed_by.is_empty() => refuse!("segments needs DISTRIBUTED BY (columns)"),
            ("segments", Some(segments @ 1..=MAX_SEGMENTS)) => segments,
            ("segments", _) => refuse!("segments must be a number from 1 to {MAX_SEGMENTS}"),
            _ => refuse!("{option} is not a table option; the only one is segments"),
        };
    }
    Ok(())
}

fn default_of(column: &ast::ColumnDef) -> Result<Option<String>> {
    let mut default = None;
    for option in &column.options {
        match &option.option {
            ColumnOption::Null | ColumnOption::NotNull | ColumnOption::Comment(_) => {}
            ColumnOption::Default(expr) => {
                let mut expr = expr.clone();
                if matches!(column.data_type, ast::DataType::Decimal(_) | ast::DataType::Numeric(_)) {
                    dialect::keep_digits(&mut expr);
                }
                // It is stored as text, so that text must mean the same.
                if !dialect::parse_expr(&expr.to_string()).is_ok_and(|again| again == expr) {
                    refuse!(
                        "the DEFAULT of {} can't be stored as written; add parentheses or simplify it",
                        column.name
                    );
                }
                default = Some(expr.to_string());
            }
            other => refuse!("{other} on column {} is not supported; a column takes NOT NULL and DEFAULT", column.name),
        }
    }
    Ok(default)
}

/// Adds the drops of `relation` and of all that depends on it, dependents first.
fn drop_with_dependents(snapshot: &Snapshot, relation: &Relation, dropped: &mut Vec<Id>) {
    if !dropped.contains(&relation.id()) {
        snapshot
            .dependents(relation)
            .into_iter()
            .for_each(|dependent| drop_with_dependents(snapshot, dependent, dropped));
        dropped.push(relation.id());
    }
}

impl Context {
    pub(super) async fn create_table(&self, mut create: CreateTable) -> Result<Outcome> {
        let (name, state) = (relation_name(&create.ast.name)?, self.catalog.statement_state());
        let mut actions = match self.pin.named(&name) {
            None => Vec::new(),
            Some(_) if create.ast.if_not_exists => return Ok(Outcome::Done),
            Some(Relation::Table(table)) if create.ast.or_replace => vec![Action::Drop(table.def.id)],
            Some(_) => refuse!("{name} already exists"),
        };
        if let Some(constraint) = create.ast.constraints.first() {
            refuse!("{constraint} is not supported: constraints other than NOT NULL would not be enforced");
        }
        let (query, defaults) =
            (create.ast.query.take(), create.ast.columns.iter().map(default_of).collect::<Result<Vec<_>>>()?);
        // DataFusion gives the columns' types, and refuses the clauses that it does not know.
        let LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(declared)) =
            dialect::plan_ast(&state, ast::Statement::CreateTable(create.ast.clone())).await?
        else {
            return Err(Error::internal("CREATE TABLE was planned as something else"));
        };
        let declared = declared.input.schema().as_arrow();
        let rows = match query {
            Some(query) => Some(dialect::analyze(&state, dialect::plan_named(&state, query, &[]).await?)?),
            None => None,
        };
        let mut table = match &rows {
            Some(rows) if declared.fields().is_empty() => table_def(&name, &nullable(rows.schema().as_arrow()))?,
            Some(rows) if declared.fields().len() != rows.schema().fields().len() => refuse!(
                "{name} has {} columns, but its query has {}",
                declared.fields().len(),
                rows.schema().fields().len()
            ),
            _ => table_def(&name, declared)?,
        };
        table.columns.iter_mut().zip(defaults).for_each(|(column, default)| column.default = default);
        distribute(&mut table, &create)?;
        let one_row: RecordBatch = batch_of(&Arc::new(Schema::empty()), Vec::new(), 1)?;
        for (default, field) in crate::table::defaults(&state, &table)?.into_iter().zip(table.schema.fields()) {
            let evaluate = |default| Ok::<_, Error>(dialect::compile_constant(&state, default)?.evaluate(&one_row)?);
            default
                .map(evaluate)
                .transpose()
                .map_err(|error| error.within(format!("the DEFAULT of {}", field.name())))?;
        }
        let table = Arc::new(table);
        actions.push(Action::CreateTable(Arc::clone(&table)));
        let Some(rows) = rows else { return self.submit(actions).await.map(|()| Outcome::Done) };
        let input = state.create_physical_plan(&rows).await?;
        self.create_and_fill(actions, &table, |destination| async move {
            IngestExec::new(input, destination).run(state.task_ctx()).await
        })
        .await
        .map(Outcome::Inserted)
    }

    /// Applies `actions`, which create `table`, and fills it, all in one commit.
    pub(super) async fn create_and_fill<F: Future<Output = Result<u64>>>(
        &self,
        actions: Vec<Action>,
        table: &Arc<TableDef>,
        fill: impl FnOnce(Destination) -> F,
    ) -> Result<u64> {
        let own = Transaction::begin(self.engine(), Arc::clone(&self.pin));
        self.engine().submit(Some(&own), actions).await?;
        let rows = fill(Destination { transaction: Some(Arc::clone(&own)), ..self.destination_of(table) }).await?;
        self.submit(own.end()).await.map(|()| rows)
    }

    pub(super) async fn create_view(&self, create: CreateView) -> Result<Outcome> {
        let (name, state) = (relation_name(&create.name)?, self.catalog.statement_state());
        self.engine().storage.check_writable()?;
        let mut continuous = false;
        for (option, value) in &create.options {
            continuous = match (option.as_str(), value.as_deref().map(str::to_ascii_lowercase).as_deref()) {
                ("continuous", None | Some("true" | "on")) => true,
                ("continuous", Some("false" | "off")) => false,
                _ => refuse!("{option} is not a view option; the only one is CONTINUOUS"),
            };
        }
        let replaced = match self.pin.named(&name) {
            Some(_) if create.if_not_exists => return Ok(Outcome::Done),
            Some(Relation::Table(_)) => refuse!("{name} already exists, as a table"),
            Some(_) if !create.or_replace => refuse!("view {name} already exists; use CREATE OR REPLACE VIEW"),
            existing => existing,
        };
        let references = state
            .resolve_table_references(&Statement::Statement(Box::new(ast::Statement::Query(create.query.clone()))))?;
        let reads: Vec<String> = references
            .iter()
            .filter_map(|table| public_name(table).ok())
            .filter(|name| self.pin.named(name).is_some())
            .collect();
        let plan = dialect::analyze(&state, dialect::plan_named(&state, create.query, &create.columns).await?)?;
        if let Some(old) = replaced {
            self.check_replacement(old, plan.schema().as_arrow()).await?;
        }
        let column_names = plan.schema().fields().iter().map(|field| field.name().clone()).collect();
        let query =
            QueryText { sql: create.sql, column_names, time_zone: session_zone(state.config_options()).to_owned() };
        let replacing = replaced.map(Relation::id);
        if continuous {
            let define = || {
                let scanned = single_table(&plan)?;
                match (&reads[..], reads.first().and_then(|name| self.pin.named(name))) {
                    ([_], Some(Relation::Table(table))) => self.engine().views.define(&name, &table.def, query),
                    (_, None) => refuse!("it reads {scanned}, which is not a stored table"),
                    _ => refuse!("it reads another view; define it on the table itself"),
                }
            };
            let view = define().map_err(|error| error.within(format!("{name} can't be a continuous view")))?;
            write::create_view(self.engine(), self.transaction(), view, replacing, self.timeout()).await?;
        } else {
            self.submit(vec![Action::CreatePlainView {
                def: Arc::new(PlainViewDef { id: Id::random(), name, query, reads }),
                replacing,
            }])
            .await?;
        }
        Ok(Outcome::Done)
    }

    /// A view that others read must keep its columns, or they would break or change their meaning.
    async fn check_replacement(&self, old: &Relation, new: &Schema) -> Result<()> {
        let Some(dependent) = self.pin.dependents(old).first().map(|view| view.name()) else { return Ok(()) };
        let columns = |schema: &Schema| {
            schema
                .fields()
                .iter()
                .map(|field| (field.name().clone(), stored_type(field.data_type())))
                .collect::<Vec<_>>()
        };
        if columns(&self.catalog.provider(&self.pin.snapshot, old).await?.schema()) != columns(new) {
            refuse!(
                "view {dependent} reads {}, so its replacement must have the same columns; drop {dependent} first",
                old.name()
            );
        }
        Ok(())
    }

    pub(super) async fn drop(
        &self,
        kind: ObjectType,
        names: &[ObjectName],
        if_exists: bool,
        cascade: bool,
    ) -> Result<Outcome> {
        if !matches!(kind, ObjectType::Table | ObjectType::View) {
            refuse!("DROP {kind} is not supported");
        }
        let (mut named, mut dropped) = (Vec::new(), Vec::new());
        for name in names {
            let name = relation_name(name)?;
            match (self.pin.named(&name), kind) {
                (None, _) if if_exists => {}
                (None, _) => refuse!("{} {name} does not exist", kind.to_string().to_lowercase()),
                (Some(Relation::Table(_)), ObjectType::View) => refuse!("{name} is a table; use DROP TABLE"),
                (Some(Relation::View(_) | Relation::PlainView(_)), ObjectType::Table) => {
                    refuse!("{name} is a view; use DROP VIEW")
                }
                (Some(relation), _) => {
                    named.push(relation.id());
                    drop_with_dependents(&self.pin, relation, &mut dropped);
                }
            }
        }
        // Without CASCADE, the snapshot refuses the drop and names the dependents that remain.
        dropped.retain(|id| cascade || named.contains(id));
        self.submit(dropped.into_iter().map(Action::Drop).collect()).await.map(|()| Outcome::Done)
    }
}

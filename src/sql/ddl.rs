//! `CREATE` and `DROP`.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::source_as_provider;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::Optimizer;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, ObjectName, ObjectType};

use super::table::{apply_clauses, declared_columns, default_of, evaluate_defaults, retention, table_def};
use super::{Context, Outcome, public_name, relation_name};
use crate::arrays::nullable;
use crate::catalog::{Id, PlainViewDef, QueryText, Source, TableDef, stored_type};
use crate::dialect::{self, CreateTable, CreateView};
use crate::error::{Error, Result, code, refuse};
use crate::functions::session_zone;
use crate::provider::TableSource;
use crate::storage::{Edit, Relation, Snapshot};
use crate::write::{self, Destination, IngestExec, OnConflict, Operation, Transaction};

/// The tables that `names` has and the plan scans, each with the columns that the plan needs.
pub(super) fn sources_of(
    state: &SessionState,
    plan: &LogicalPlan,
    snapshot: &Snapshot,
    names: &[String],
) -> Result<Vec<Source>> {
    let tables = names.iter().filter_map(|name| snapshot.table(snapshot.named(name)?.id()).ok());
    let mut sources: BTreeMap<Id, Source> =
        tables.map(|table| (table.def.id, Source { table: Arc::clone(&table.def), reads: Vec::new() })).collect();
    let narrowed =
        Optimizer::with_rules(vec![Arc::new(OptimizeProjections::new())]).optimize(plan.clone(), state, |_, _| {})?;
    narrowed.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && let Ok(provider) = source_as_provider(&scan.source)
            && let Some(table) = provider.downcast_ref::<TableSource>()
        {
            sources
                .entry(table.def.id)
                .and_modify(|source| source.reads.extend(table.column_ids(scan.projection.as_ref())));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(sources.into_values().collect())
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
            Some(Relation::Table(table)) if create.ast.or_replace => vec![Edit::Drop(table.def.id)],
            Some(_) => refuse!(code::DUPLICATE_TABLE => "{name} already exists"),
        };
        let (query, defaults) =
            (create.ast.query.take(), create.ast.columns.iter().map(default_of).collect::<Result<Vec<_>>>()?);
        let declared = &declared_columns(&state, create.ast.clone()).await?;
        let rows = match query {
            Some(query) => Some(dialect::analyze(&state, dialect::plan_named(&state, query, &[]).await?)?),
            None => None,
        };
        let mut table = match &rows {
            // The rows that a table starts with promise nothing about later ones.
            Some(rows) if declared.fields().is_empty() => table_def(&name, &nullable(rows.schema().as_arrow()))?,
            Some(rows) if declared.fields().len() != rows.schema().fields().len() => refuse!(
                "{name} has {} columns, but its query has {}",
                declared.fields().len(),
                rows.schema().fields().len()
            ),
            _ => table_def(&name, declared)?,
        };
        table.columns.iter_mut().zip(defaults).for_each(|(column, default)| column.default = default);
        let notices = apply_clauses(&state, &mut table, &create.ast, &create.clauses)?;
        evaluate_defaults(&state, &table)?;
        self.notices.lock().extend(notices);
        let table = Arc::new(table);
        actions.push(Edit::CreateTable(Arc::clone(&table)));
        let Some(rows) = rows else { return self.submit(actions).await.map(|()| Outcome::Done) };
        let input = state.create_physical_plan(&rows).await?;
        self.create_and_fill(actions, &table, |destination| async move {
            IngestExec::new(input, destination, Operation::Insert(OnConflict::Fail)).run(state.task_ctx()).await
        })
        .await
        .map(Outcome::Inserted)
    }

    /// Applies `actions`, which create or alter `table`, and fills it, all in one commit.
    pub(super) async fn create_and_fill<F: Future<Output = Result<u64>>>(
        &self,
        actions: Vec<Edit>,
        table: &Arc<TableDef>,
        fill: impl FnOnce(Destination) -> F,
    ) -> Result<u64> {
        let own = Transaction::begin(self.engine(), Arc::clone(&self.pin));
        self.engine().submit(Some(&own), actions).await?;
        let rows = fill(Destination { transaction: Some(Arc::clone(&own)), ..self.destination_of(table) }).await?;
        self.engine().submit_steps(self.transaction(), own.end()).await.map(|()| rows)
    }

    pub(super) async fn create_view(&self, create: CreateView) -> Result<Outcome> {
        let (name, state) = (relation_name(&create.name)?, self.catalog.statement_state());
        self.engine().storage.check_writable()?;
        let (mut continuous, mut append_only, mut kept_for) = (false, false, None);
        for (option, value) in &create.options {
            let is_on = || match value.as_deref().map(str::to_ascii_lowercase).as_deref() {
                None | Some("true" | "on") => Ok::<_, crate::Error>(true),
                Some("false" | "off") => Ok(false),
                _ => refuse!("the view option {option} is true or false"),
            };
            match option.as_str() {
                "continuous" => continuous = is_on()?,
                "append_only" => append_only = is_on()?,
                "retention" => kept_for = retention(Some(value.as_deref().unwrap_or_default()))?,
                _ => refuse!("{option} is not a view option; they are CONTINUOUS, APPEND_ONLY and retention"),
            }
        }
        if !continuous && (append_only || kept_for.is_some()) {
            refuse!("APPEND_ONLY and retention are for continuous views; add CONTINUOUS");
        }
        let replaced = match self.pin.named(&name) {
            Some(_) if create.if_not_exists => return Ok(Outcome::Done),
            Some(Relation::Table(_)) => refuse!(code::DUPLICATE_TABLE => "{name} already exists, as a table"),
            Some(_) if !create.or_replace => {
                refuse!(code::DUPLICATE_TABLE => "view {name} already exists; use CREATE OR REPLACE VIEW")
            }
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
            self.pin.check_replaceable(old.id())?;
            self.check_replacement(old, plan.schema().as_arrow()).await?;
        }
        let column_names = plan.schema().fields().iter().map(|field| field.name().clone()).collect();
        let query =
            QueryText { sql: create.sql, column_names, time_zone: session_zone(state.config_options()).to_owned() };
        let replacing = replaced.map(Relation::id);
        if continuous {
            let defined = self.define(&name, &state, &plan, query, (&references, &reads), append_only);
            let (def, view) = defined.map_err(|error| error.within(format!("{name} can't be a continuous view")))?;
            let mut finishing = vec![Edit::PublishView { view: def.id, replacing }];
            finishing.extend(self.retaining(def.id, &view, kept_for)?);
            write::create_view(self.engine(), self.transaction(), def, finishing, self.timeout()).await?;
        } else {
            self.submit(vec![Edit::CreatePlainView {
                def: Arc::new(PlainViewDef {
                    id: Id::random(),
                    name,
                    query,
                    sources: sources_of(&state, &plan, &self.pin, &reads)?,
                    reads,
                }),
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
                (None, _) => return Err(Error::no_relation(kind.to_string().to_lowercase(), &name)),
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
        self.submit(dropped.into_iter().map(Edit::Drop)).await.map(|()| Outcome::Done)
    }
}

//! `ALTER TABLE`, `ALTER VIEW` and `TRUNCATE`.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::DFSchema;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, ExprSchemable};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::sql::sqlparser::ast::helpers::stmt_create_table::CreateTableBuilder;
use datafusion::sql::sqlparser::ast::{self, ColumnOption};
use itertools::Itertools;

use super::table::{
    column_value, declared_columns, default_of, evaluate_defaults, retention, retention_option, set_retention,
    stored_schema,
};
use super::{Context, Outcome, relation_name};
use crate::arrays::retype;
use crate::catalog::{ColumnDef, Id, Retention, TableDef};
use crate::dialect::{self, Alter, AlterStep};
use crate::error::{Error, Result, refuse};
use crate::maintenance::believed_time;
use crate::storage::{Action, Edit, Relation, Table, View};
use crate::view::CompiledView;
use crate::write::{discard_history, expire};

fn edit_fields(table: &mut TableDef, edit: impl FnOnce(&mut Vec<Field>)) -> Result<()> {
    let mut fields = table.schema.fields().iter().map(|field| field.as_ref().clone()).collect_vec();
    edit(&mut fields);
    table.schema = stored_schema(&fields)?;
    Ok(())
}

fn position_of(table: &TableDef, name: &str) -> Result<usize> {
    table.schema.index_of(name).map_err(|_| Error::no_column(&table.name, name, &table.schema))
}

fn drop_column(table: &mut TableDef, name: &str) -> Result<()> {
    let position = position_of(table, name)?;
    let id = table.columns[position].id;
    let roles = [
        (table.primary_key.contains(&id), "primary key"),
        (table.distributed_by.contains(&id), "distribution key"),
        (table.partitioning.is_some_and(|partitioning| partitioning.column == id), "partition key"),
        (table.sort_key.iter().any(|sort| sort.column == id), "sort key"),
    ];
    if let Some((_, role)) = roles.iter().find(|(has_role, _)| *has_role) {
        refuse!("can't drop column {name}, which is in the {role} of {}", table.name);
    }
    table.columns.remove(position);
    edit_fields(table, |fields| drop(fields.remove(position)))
}

/// Returns whether its default is volatile, so that one value can't stand for the existing rows'.
async fn add_column(state: &SessionState, table: &mut TableDef, column: ast::ColumnDef) -> Result<bool> {
    if column.options.iter().any(|option| matches!(option.option, ColumnOption::PrimaryKey(_))) {
        refuse!("a primary key can't be added to a table that exists");
    }
    table.columns.push(ColumnDef { default: default_of(&column)?, ..ColumnDef::plain(table.next_column) });
    table.next_column += 1;
    let create = CreateTableBuilder::new(ast::Ident::new("added").into()).columns(vec![column]).build();
    let field = declared_columns(state, create).await?.field(0).clone();
    edit_fields(table, |fields| fields.push(field))?;
    let last = table.columns.len() - 1;
    let value = evaluate_defaults(state, table)?.pop().flatten().filter(|value| value.logical_null_count() == 0);
    table.columns[last].initial =
        value.map(|value| retype(&value, table.schema.field(last).data_type())).transpose()?;
    Ok(crate::table::defaults(state, table)?[last].as_ref().is_some_and(Expr::is_volatile))
}

impl Context {
    pub(super) async fn alter(&self, alter: Alter) -> Result<Outcome> {
        let name = relation_name(&alter.name)?;
        let sets_retention = alter.steps.iter().any(|step| matches!(step, AlterStep::Set(_)));
        let stands_alone =
            |step: &AlterStep| matches!(step, AlterStep::DropPartitionsBefore(_) | AlterStep::DiscardHistory(_));
        if alter.steps.len() > 1 && (alter.is_view || alter.steps.iter().any(stands_alone)) {
            refuse!("DROP PARTITIONS, and each change to a view, needs a statement of its own");
        }
        match (self.pin.named(&name), alter.is_view) {
            (None, _) if alter.if_exists => {}
            (None, is_view) => return Err(Error::no_relation(if is_view { "view" } else { "table" }, &name)),
            (Some(Relation::Table(table)), false) => self.alter_table(table, alter.steps).await?,
            (Some(Relation::View(view)), true) => self.alter_view(view, &alter.steps[0]).await?,
            (Some(Relation::Table(_)), true) => refuse!("{name} is a table; use ALTER TABLE"),
            (Some(Relation::PlainView(_)), true) => refuse!("{name} is an ordinary view, which stores nothing"),
            (Some(_), false) => refuse!("{name} is a view; use ALTER VIEW"),
        }
        if sets_retention && self.transaction().is_none() {
            self.catalog.access.shared.maintenance.work.apply_retentions().await;
        }
        Ok(Outcome::Done)
    }

    async fn alter_table(&self, stored: &Table, steps: Vec<AlterStep>) -> Result<()> {
        let (state, mut actions) = (self.catalog.statement_state(), Vec::new());
        let mut table = TableDef { version: stored.def.version + 1, ..TableDef::clone(&stored.def) };
        for step in steps {
            match step {
                AlterStep::AddColumn { column, if_not_exists: true }
                    if table.column_named(&dialect::normalize(&column.name)).is_some() => {}
                AlterStep::AddColumn { column, .. } => {
                    let name = column.name.clone();
                    if add_column(&state, &mut table, *column).await? {
                        if stored.rows() > 0 {
                            refuse!(
                                "the DEFAULT of {name} differs for each row, so adding it would rewrite {}; add the column without it, and UPDATE",
                                table.name
                            );
                        }
                        actions.push(stored.expectation(None));
                    }
                }
                AlterStep::DropColumn { name, if_exists: true } if table.column_named(&name).is_none() => {}
                AlterStep::DropColumn { name, .. } => drop_column(&mut table, &name)?,
                AlterStep::RenameColumn { from, to } => {
                    let position = position_of(&table, &from)?;
                    edit_fields(&mut table, |fields| fields[position].set_name(to))?;
                }
                AlterStep::Set(options) => set_retention(&mut table, retention_option(&options)?)?,
                AlterStep::DropPartitionsBefore(bound) => {
                    let Some(partitioning) = table.partitioning else {
                        refuse!("{} has no partitions; use DELETE", table.name)
                    };
                    let Some(kept) =
                        partitioning.stride.range_of(column_value(&state, &table, partitioning.column, &bound)?)
                    else {
                        refuse!("{bound} is out of range")
                    };
                    return expire(self.engine(), self.transaction(), table.id, kept.start, None, self.timeout()).await;
                }
                AlterStep::DiscardHistory(_) => refuse!("only views have history"),
            }
        }
        actions.push(Edit::AlterTable(Arc::new(table)).into());
        self.submit(actions).await
    }

    async fn alter_view(&self, stored: &View, step: &AlterStep) -> Result<()> {
        let (id, view) = (stored.def.id, self.engine().views.get(&self.pin, stored.def.id)?);
        match step {
            AlterStep::Set(options) => {
                self.submit(self.retaining(id, &view, retention(retention_option(options)?)?)?).await
            }
            AlterStep::DiscardHistory(filter) => {
                let filter = filter.as_deref().map(|filter| self.key_filter(stored, &view, filter)).transpose()?;
                discard_history(self.engine(), self.transaction(), id, filter.as_ref(), self.timeout()).await
            }
            _ => refuse!("only tables can be changed that way"),
        }
    }

    /// The edits that give a view a retention, and the horizon that it means now.
    pub(super) fn retaining(&self, id: Id, view: &CompiledView, retention: Option<Retention>) -> Result<Vec<Edit>> {
        let now = believed_time(&self.pin, (self.catalog.access.shared.maintenance.work.clock)());
        let horizon = retention.as_ref().map(|retention| view.horizon(retention, now)).transpose()?.flatten();
        Ok([Edit::Retain { view: id, retention }]
            .into_iter()
            .chain(horizon.map(|before| Edit::Horizon { view: id, before }))
            .collect())
    }

    /// A condition on the view's own key columns, compiled for its runs.
    fn key_filter(&self, stored: &View, view: &CompiledView, filter: &ast::Expr) -> Result<Arc<dyn PhysicalExpr>> {
        let (state, names) = (self.catalog.statement_state(), &stored.def.definition.query.column_names);
        let named = |(key, field): (usize, &Arc<Field>)| match view
            .output_keys
            .iter()
            .position(|output| *output == Some(key))
        {
            Some(column) => field.as_ref().clone().with_name(&names[column]),
            None => field.as_ref().clone().with_name(format!("{}#{key}", stored.def.id)),
        };
        let keys = DFSchema::try_from_qualified_schema(
            datafusion::common::TableReference::bare(view.name.as_str()),
            &Schema::new(view.layout.keys().iter().enumerate().map(named).collect_vec()),
        )?;
        let planned = dialect::plan_expr(&state, filter.clone(), &keys).map_err(|_| {
            let keys =
                view.output_keys.iter().zip(names).filter(|(key, _)| key.is_some()).map(|(_, name)| name).join(", ");
            Error::invalid(format!(
                "DISCARD HISTORY takes a condition on the view's keys ({keys}), and {filter} is not one"
            ))
        })?;
        if planned.get_type(&keys)? != DataType::Boolean {
            refuse!("{filter} is not a condition");
        }
        Ok(dialect::compile(&state, dialect::projection(vec![planned], keys)?)?.remove(0))
    }

    pub(super) async fn truncate(&self, truncate: &ast::Truncate) -> Result<Outcome> {
        if truncate.partitions.is_some() {
            refuse!("TRUNCATE empties a whole table; use ALTER TABLE … DROP PARTITIONS BEFORE, or DELETE");
        }
        let mut actions: Vec<Action> = Vec::new();
        for name in truncate
            .table_names
            .iter()
            .map(|target| relation_name(&target.name))
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .unique()
        {
            if !truncate.if_exists || self.pin.named(&name).is_some() {
                let table = self.pin.table(self.destination(&name)?.table.id)?;
                // A transaction must not erase rows that others commit after it has looked.
                actions.extend(self.transaction().map(|_| table.expectation(None)));
                actions.push(Edit::Truncate(table.def.id).into());
            }
        }
        self.submit(actions).await.map(|()| Outcome::Done)
    }
}

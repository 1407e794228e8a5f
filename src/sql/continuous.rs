//! Settling what a continuous view's query reads: its table, the tables that it joins, and any view beneath it.

use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use itertools::Itertools;

use super::ddl::sources_of;
use super::{Context, public_name};
use crate::catalog::{Definition, QueryText, Source, ViewDef};
use crate::error::{Error, ErrorKind, Result, refuse};
use crate::functions::session_zone;
use crate::storage::{Relation, Table};
use crate::view::{CompiledView, leading_table};

/// How many continuous views may stand one on another.
const MAX_DEPTH: usize = 8;

impl Context {
    /// `plan` is the analyzed query. `references` are all that it names, and `reads` those that are stored.
    pub(super) fn define(
        &self,
        name: &str,
        state: &SessionState,
        plan: &LogicalPlan,
        query: QueryText,
        (references, reads): (&[TableReference], &[String]),
        append_only: bool,
    ) -> Result<(Arc<ViewDef>, Arc<CompiledView>)> {
        let is_foreign = |table: &&TableReference| {
            !public_name(table).is_ok_and(|name| reads.contains(&name) || state.table_functions().contains_key(&name))
        };
        if let Some(foreign) = references.iter().find(is_foreign) {
            refuse!("it reads {foreign}, which is not a stored table");
        }
        let (mut tables, mut views) = (Vec::new(), Vec::new());
        for relation in reads.iter().unique().filter_map(|name| self.pin.named(name)) {
            match relation {
                Relation::Table(table) => tables.push(table),
                Relation::View(view) if view.def.name == name => refuse!("it would read from itself"),
                Relation::View(view) => views.push(&view.def),
                Relation::PlainView(view) => {
                    refuse!("it reads the ordinary view {}; define it on the table itself", view.name)
                }
            }
        }
        let has_joins = plan.exists(|node| Ok(matches!(node, LogicalPlan::Join(_))))?;
        let dimensions = if has_joins { sources_of(state, plan, &self.pin, reads)? } else { Vec::new() };
        let define = |table, inner, append_only| {
            let definition = Definition {
                query: query.clone(),
                source: Source { table, reads: Vec::new() },
                dimensions: dimensions.clone(),
                inner,
            };
            self.engine().views.define(name, definition, append_only)
        };
        match views[..] {
            [] if tables.is_empty() => refuse!("it reads no table"),
            [] => {
                let leading = leading_table(plan)?;
                let Some(first) = tables.iter().find(|table| table.def.name == leading) else {
                    refuse!("it reads {leading}, which is not a stored table")
                };
                // Raw rows expire from a partitioned table, so its view must be the one that keeps states.
                let is_partitioned = |table: &&&Table| table.def.partitioning.is_some();
                let partitioned = tables.iter().filter(|_| !is_partitioned(&first)).filter(is_partitioned);
                let larger = tables.iter().filter(|table| first.rows() > 0 && table.rows() > first.rows());
                let on = |table: &&Table| define(Arc::clone(&table.def), None, append_only);
                partitioned.chain([first]).chain(larger).map(on).find(Result::is_ok).unwrap_or_else(|| on(first))
            }
            [inner] if inner.depth() + 1 >= MAX_DEPTH => {
                Err(Error::new(ErrorKind::Limit, format!("continuous views can be nested at most {MAX_DEPTH} deep")))
            }
            [inner] if inner.definition.query.time_zone != session_zone(state.config_options()) => {
                refuse!(
                    "{} is in the time zone {1}, so first run SET TIME ZONE '{1}'",
                    inner.name,
                    inner.definition.query.time_zone
                )
            }
            [inner] => define(
                Arc::clone(&inner.definition.source.table),
                Some(Arc::clone(inner)),
                append_only || inner.append_only,
            ),
            _ => refuse!("it reads several views; it can stand on one, and join tables to it"),
        }
    }
}

//! Choosing among the views of a grouping's tables.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt::Display;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use chrono::Utc;
use datafusion::catalog::TableProvider;
use datafusion::common::TableReference;
use datafusion::config::ConfigOptions;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder, TableScan};
use itertools::Itertools;

use crate::catalog::ViewDef;
use crate::error::Result;
use crate::provider::{TableSource, ViewSource};
use crate::rollup::{Derived, Normalizer, Rollup, Star, named_as, scan_of, scans};
use crate::storage::{Snapshot, Table, View};
use crate::view::{CompiledView, Demand, Shape, Yield};

/// With fewer rows than this, a view is read too quickly for its cost to matter.
const FEW_ROWS: u64 = 50_000;

struct Candidate {
    def: Arc<ViewDef>,
    view: Arc<CompiledView>,
    rollup: Rollup,
    table: Arc<dyn TableProvider>,
    /// The rows that it spares, less those that it reads.
    gain: f64,
    groups: u64,
}

pub struct Search<'a> {
    grouping: &'a Aggregate,
    options: &'a ConfigOptions,
    shared_options: OnceCell<Arc<ConfigOptions>>,
    /// Where to say what became of each view, if anyone asks.
    notes: Option<&'a mut Vec<String>>,
    best: Option<Candidate>,
}

impl<'a> Search<'a> {
    pub fn new(grouping: &'a Aggregate, options: &'a ConfigOptions, notes: Option<&'a mut Vec<String>>) -> Self {
        Self { grouping, options, shared_options: OnceCell::new(), notes, best: None }
    }

    /// The plan that gives the grouping's rows from a view, if one can.
    pub fn run(mut self) -> Result<Option<LogicalPlan>> {
        for scan in scans(&self.grouping.input) {
            if let Ok(provider) = source_as_provider(&scan.source) {
                self.try_table(scan, &provider)?;
            }
        }
        let Some(Candidate { def, view, rollup, table, groups, .. }) = self.best else { return Ok(None) };
        let Some(source) = table.downcast_ref::<TableSource>() else { return Ok(None) };
        self.notes.into_iter().for_each(|notes| notes.push(format!("{}: used", def.name)));
        let fields = self.grouping.schema.fields();
        // A small total is quickest with no operator but the scan. A large one is worth DataFusion's threads.
        let total = rollup.total_filters().filter(|_| groups <= FEW_ROWS);
        let yields = if total.is_some() { Yield::Total } else { Yield::of(&rollup) };
        let (shape, factories) =
            Shape::of_rollup(&rollup, &fields[fields.len() - rollup.aggregates.len()..], &table.schema(), yields)?;
        let demand = Demand { cut: rollup.cut.clone(), nests_from: rollup.nests_from };
        let states = ViewSource::new(source.access.clone(), &def, &view, &shape).standing_in_for_table(demand);
        let (groups, columns) = match total {
            Some(filters) => {
                let (name, source) = (TableReference::bare(&*def.name), provider_as_source(Arc::new(states)));
                let scan = LogicalPlanBuilder::scan_with_filters(name, source, None, filters)?.build()?;
                let results =
                    scan.schema().columns().into_iter().skip(rollup.key_types.len()).map(Expr::Column).collect();
                (scan, results)
            }
            None => rollup.plan(scan_of(&def.name, Arc::new(states))?, &factories)?,
        };
        named_as(groups, columns, &self.grouping.schema).map(Some)
    }

    fn pass_over(&mut self, view: &ViewDef, reason: &dyn Display) {
        self.notes.iter_mut().for_each(|notes| notes.push(format!("{}: passed over, because {reason}", view.name)));
    }

    fn try_table(&mut self, scan: &TableScan, provider: &Arc<dyn TableProvider>) -> Result<()> {
        let Some(source) = provider.downcast_ref::<TableSource>() else { return Ok(()) };
        let (snapshot, schema) = (source.access.snapshot(), provider.schema());
        let Some(table) = snapshot.table(source.def.id).ok().filter(|table| !table.views.is_empty()) else {
            return Ok(());
        };
        let views = table.views.iter().filter_map(|id| snapshot.view(*id).ok());
        let star =
            match Star::of(self.grouping, scan).and_then(|star| Normalizer::new(self.options, &schema).star(star)) {
                Ok(star) => star,
                Err(error) => {
                    views.for_each(|view| {
                        self.pass_over(&view.def, &format_args!("the query can't be answered from any view: {error}"))
                    });
                    return Ok(());
                }
            };
        // count(x) of a column that is never NULL no longer reads it.
        let names = star
            .expressions()
            .flat_map(Expr::column_refs)
            .filter(|column| column.relation.is_none())
            .map(|column| &column.name)
            .unique();
        let needed = names.map(|name| (name, source.def.column_named(name))).collect_vec();
        for stored in views {
            let def = &stored.def;
            match needed.iter().find(|(_, id)| !id.is_some_and(|id| def.definition.source.reads.contains(&id))) {
                Some((name, _)) => self.pass_over(def, &format_args!("it does not read {name}")),
                None if def.append_only => self.pass_over(def, &"it is APPEND_ONLY"),
                None => self
                    .try_view(&snapshot, (table, provider, source), &schema, &star, stored)?
                    .iter()
                    .for_each(|reason| self.pass_over(def, reason)),
            }
        }
        Ok(())
    }

    /// Gives the reason if the view can't be used.
    fn try_view(
        &mut self,
        snapshot: &Snapshot,
        (table, provider, source): (&Table, &Arc<dyn TableProvider>, &TableSource),
        schema: &SchemaRef,
        star: &Star,
        stored: &View,
    ) -> Result<Option<String>> {
        let def = &stored.def;
        let view = match source.access.shared.engine.views.get(snapshot, def.id) {
            Ok(view) => view,
            Err(error) => return Ok(Some(error.to_string())),
        };
        let mut kept = Cow::Borrowed(&view.stored);
        if view.table.version != source.def.version {
            let fields = view.input.columns().zip(view.input.schema.fields()).map(|(id, field)| {
                Some(field.as_ref().clone().with_name(schema.field(source.def.position(id)?).name()))
            });
            let Some(fields) = fields.collect::<Option<Vec<_>>>() else {
                return Ok(Some("it reads a column that is newer than the query".to_string()));
            };
            kept = Cow::Owned(kept.renamed(Arc::new(arrow::datatypes::Schema::new(fields)))?);
        }
        let rollup = match kept.roll_up(star, schema, &source.zone) {
            Ok(rollup) => rollup,
            Err(mismatch) => return Ok(Some(mismatch.to_string())),
        };
        if !snapshot.is_published(snapshot.relation(def.id)?) {
            return Ok(None);
        }
        let (demand, now) = (Demand { cut: rollup.cut.clone(), nests_from: rollup.nests_from }, Utc::now());
        let coverage = match view.coverage(Some(stored), table, &demand, now, &|| {
            Arc::clone(self.shared_options.get_or_init(|| Arc::new(self.options.clone())))
        }) {
            Ok(coverage) => coverage,
            Err(error) => return Ok(Some(error.to_string())),
        };
        if let Some(obstacle) = coverage.obstacle {
            return Ok(Some(obstacle.to_string()));
        }
        let (rows, groups) = (table.rows(), stored.totals().map(|run| run.rows).sum::<u64>());
        let only_counts = star.steps.is_empty()
            && star.keys.is_empty()
            && rollup
                .aggregates
                .iter()
                .all(|derived| matches!(derived, Derived::Merge { stored: 0, filter: None, .. }));
        if groups > FEW_ROWS && (only_counts || (2 * groups > rows && !rollup.keeps_groups())) {
            return Ok(Some("the table gives the answer as quickly".to_string()));
        }
        // Among equals, fewer keys are less work.
        let gain =
            rows as f64 * (1.0 - coverage.edge_share(now)) - groups as f64 - view.layout.key_count as f64 / 100.0;
        let candidate = Candidate {
            def: Arc::clone(def),
            view: Arc::clone(&view),
            rollup,
            table: Arc::clone(provider),
            gain,
            groups,
        };
        let loser = if self.best.as_ref().is_none_or(|best| gain > best.gain) {
            self.best.replace(candidate)
        } else {
            Some(candidate)
        };
        loser.into_iter().for_each(|loser| self.pass_over(&loser.def, &"another view is cheaper"));
        Ok(None)
    }
}

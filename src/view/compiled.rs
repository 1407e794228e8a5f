//! A view's definition, planned once: physical expressions for ingest, and a plan for reading.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef, Schema, SchemaRef};
use datafusion::catalog::empty::EmptyTable;
use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList, MemorySchemaProvider,
    SchemaProvider,
};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::functions_aggregate::all_default_aggregate_functions;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, LogicalPlan, lit};
use datafusion::physical_expr::expressions::{Column, Literal};
use futures::FutureExt;
use itertools::Itertools;

use super::compose::compose;
use super::feed::{AggregateInputs, Physical};
use super::merge::{Layout, StateColumns};
use super::shape::{Output, Shape};
use super::{Feed, Yield, definition};
use crate::catalog::{ColumnId, Definition, TableDef};
use crate::dialect::{self, CATALOG, SCHEMA};
use crate::error::{Error, Result, refuse};
use crate::functions::aggregate::{self, Factory};
use crate::rollup::{Bucket, Call, Derived, Normalizer, Rollup, Star, Step, Stored, compile_call};
use crate::table::Projection;

pub struct CompiledView {
    pub name: String,
    /// As it was when the view was defined.
    pub table: Arc<TableDef>,
    /// The table's columns that it reads, in its zone.
    pub input: Projection,
    pub layout: Layout,
    pub stored: Stored,
    pub feed: Arc<Feed>,
    /// For a view on a view, what turns that one's states into this one's.
    pub from_inner: Option<Arc<Feed>>,
    /// Which key each distribution column is, if all are keys. No group then spans two segments.
    pub distribution_keys: Option<Vec<usize>>,
    /// The stored keys, and the result of each of `ingest`'s aggregates.
    pub groups: Shape,
    /// The view's own output, if it only picks and renames from `groups`.
    pub direct: Option<Shape>,
    /// Which key each of the view's own columns is.
    pub output_keys: Vec<Option<usize>>,
    /// The view's own columns, of its table's and of aggregates, if its rows are simply its groups.
    pub(super) columns: Option<Vec<Option<Expr>>>,
    /// For a view that joins, how its states are joined and merged when it is read.
    pub(super) joining: Option<(Rollup, Shape, Vec<Option<Factory>>)>,
    pub(super) ingest: Star,
    /// Each of `grouping`'s aggregates, as an expression of `ingest`'s.
    pub(super) results: Vec<Expr>,
    pub(super) grouping: Aggregate,
    pub(super) plan: LogicalPlan,
}

impl CompiledView {
    pub(super) fn compile(state: &SessionState, name: &str, definition: &Definition) -> Result<Self> {
        let (table, zone) = (&definition.source.table, &definition.query.time_zone);
        let inner =
            definition.inner.as_ref().map(|inner| Self::compile(state, &inner.name, &inner.definition)).transpose()?;
        let (mut state, columns) = (dialect::in_zone(state, zone)?, table.schema_in(zone));
        let fact =
            inner.as_ref().map_or((table.name.as_str(), Arc::clone(&columns)), |inner| (&inner.name, inner.schema()));
        let dimensions =
            definition.dimensions.iter().map(|source| (source.table.name.as_str(), source.table.schema_in(zone)));
        state.register_catalog_list(catalog_of(dimensions.chain([fact.clone()]))?);
        let plan = dialect::replan(&state, &definition.query)
            .now_or_never()
            .ok_or_else(|| Error::internal("planning a view had to wait"))??;
        let plan = dialect::analyze(&state, plan)?;

        let (grouping, normalizer) =
            (definition::lowest_grouping(&plan)?, Normalizer::new(state.config_options(), &columns));
        let (star, _) = definition::star_of(&grouping, Some(fact.0))?;
        let written = &grouping.schema.fields()[star.keys.len()..];
        let (star, results) = match &inner {
            Some(inner) => compose(Normalizer::new(state.config_options(), &fact.1).star(star)?, written, inner)?,
            None => (star.clone(), star.aggregates),
        };
        let (star, results): (_, Vec<Expr>) =
            (normalizer.star(star)?, results.into_iter().map(|result| normalizer.expr(result)).try_collect()?);
        let ingest = definition::ingest_part(&star, &table.name)?;

        let used: HashSet<&str> =
            ingest.expressions().flat_map(Expr::column_refs).map(|column| column.name.as_str()).collect();
        let positions =
            (0..table.columns.len()).filter(|at| used.contains(columns.field(*at).name().as_str())).collect_vec();
        let input = Projection::new(
            table,
            positions.iter().map(|at| table.columns[*at].id),
            Arc::new(columns.project(&positions)?),
        );
        let compiler = Compiler { state: &state, input: Arc::new(DFSchema::try_from(Arc::clone(&input.schema))?) };
        let field_of = |call: &Expr| {
            let field = call.to_field(compiler.input.as_ref())?.1;
            let label = results.iter().position(|result| result == call).map_or(field.name(), |at| written[at].name());
            Ok(Arc::new(field.as_ref().clone().with_name(label)))
        };
        let fields: Vec<FieldRef> = ingest.aggregates.iter().map(field_of).collect::<Result<_>>()?;
        let (feed, calls, groups) = compiler.feed(name, &input, &ingest, &fields)?;
        let stored = Stored {
            input: Arc::clone(&input.schema),
            zone: zone.clone(),
            filters: ingest.conditions().cloned().collect(),
            key_types: groups.schema.fields()[..ingest.keys.len()]
                .iter()
                .map(|field| field.data_type().clone())
                .collect(),
            buckets: ingest.keys.iter().map(|key| Bucket::of(key, &input.schema)).collect(),
            keys: ingest.keys.clone(),
            aggregates: calls
                .iter()
                .filter_map(|call| if let Expr::AggregateFunction(call) = call { Some(Call::of(call)) } else { None })
                .collect(),
        };
        let joining = star.has_joins().then(|| {
            let rollup = stored.roll_up(&star, &columns, zone).map_err(Error::invalid)?;
            Shape::of_rollup(&rollup, &fields, &columns, Yield::of(&rollup))
                .map(|(shape, factories)| (rollup, shape, factories))
        });
        let from_inner = inner.map(|inner| inner.feeding(&state, &feed, &Star { aggregates: calls, ..ingest.clone() }));

        let (outputs, has_each_group) = definition::outputs(&plan, &[&star.keys[..], &results].concat())?;
        let key_of = |column: &ColumnId| {
            let name = columns.field(table.position(*column)?).name();
            ingest.keys.iter().position(|key| key.try_as_col().is_some_and(|key| key.name == *name))
        };
        let is_direct = !star.has_joins() && definition::only_projects(&plan);
        Ok(Self {
            name: name.to_owned(),
            table: Arc::clone(table),
            input,
            layout: feed.layout.clone(),
            stored,
            feed: Arc::new(feed),
            from_inner: from_inner.transpose()?.map(Arc::new),
            distribution_keys: table.distributed_by.iter().map(key_of).collect(),
            direct: is_direct.then(|| direct_shape(&plan, &outputs, &ingest, &groups)).flatten(),
            output_keys: outputs
                .iter()
                .map(|output| ingest.keys.iter().position(|key| Some(key) == output.as_ref()))
                .collect(),
            columns: (has_each_group && !star.has_joins()).then_some(outputs),
            joining: joining.transpose()?,
            groups,
            ingest,
            results,
            grouping,
            plan,
        })
    }

    /// The view's own columns.
    pub(super) fn schema(&self) -> SchemaRef {
        Arc::clone(self.plan.schema().inner())
    }

    /// The feed that makes `outer`'s states from this view's. `ingest` has all of its stored aggregates.
    fn feeding(&self, state: &SessionState, outer: &Feed, ingest: &Star) -> Result<Feed> {
        let rollup = self.stored.roll_up(ingest, &self.table.schema_in(&self.stored.zone), &self.stored.zone);
        let rollup = rollup.map_err(|why| {
            Error::invalid(format!("{}: {why}; define this view on {} instead", self.name, self.table.name))
        })?;
        let compiler = Compiler { state, input: Arc::new(DFSchema::try_from(Arc::clone(&self.layout.schema))?) };
        let inputs = |derived: &Derived| match derived {
            Derived::OfKeys(call) => compiler.aggregate(call, "an aggregate of keys").map(|(inputs, _)| inputs),
            Derived::Merge { stored, columns, filter, .. } => {
                let all = self.layout.aggregates[*stored].columns.clone();
                let column = |at: usize| Arc::new(Column::new(self.layout.schema.field(at).name(), at)) as Physical;
                let arguments = columns
                    .clone()
                    .map_or(all.clone(), |some| all.start + some.start..all.start + some.end)
                    .map(column)
                    .collect();
                Ok(AggregateInputs {
                    arguments,
                    filter: filter.as_ref().map(|filter| compiler.expr(filter)).transpose()?,
                    are_states: true,
                })
            }
        };
        let filters = rollup
            .steps
            .iter()
            .filter_map(|step| if let Step::Filter(filter) = step { Some(compiler.expr(filter)) } else { None });
        Ok(Feed {
            filters: filters.try_collect()?,
            keys: rollup.keys.iter().map(|key| compiler.expr(key)).try_collect()?,
            aggregates: rollup.aggregates.iter().map(inputs).try_collect()?,
            ..outer.clone()
        })
    }
}

/// A catalog of empty tables, so that a definition can name nothing else.
fn catalog_of<'a>(tables: impl Iterator<Item = (&'a str, SchemaRef)>) -> Result<Arc<dyn CatalogProviderList>> {
    let (schema, catalog, list) =
        (MemorySchemaProvider::new(), MemoryCatalogProvider::new(), MemoryCatalogProviderList::new());
    for (name, columns) in tables.unique_by(|(name, _)| *name) {
        schema.register_table(name.to_owned(), Arc::new(EmptyTable::new(columns)))?;
    }
    catalog.register_schema(SCHEMA, Arc::new(schema))?;
    list.register_catalog(CATALOG.to_owned(), Arc::new(catalog));
    Ok(Arc::new(list))
}

struct Compiler<'a> {
    state: &'a SessionState,
    input: Arc<DFSchema>,
}

impl Compiler<'_> {
    fn expr(&self, expr: &Expr) -> Result<Physical> {
        Ok(self.state.create_physical_expr(dialect::simplify(self.state, expr.clone(), &self.input)?, &self.input)?)
    }

    fn aggregate(&self, call: &Expr, label: &str) -> Result<(AggregateInputs, Factory)> {
        let Expr::AggregateFunction(function) = call else {
            return Err(Error::internal(format!("{call} is not an aggregate")));
        };
        check_mergeable(function)?;
        // Only the arguments are simplified: a function may simplify itself into others with other states.
        let call = call
            .clone()
            .map_children(|child| dialect::simplify(self.state, child, &self.input).map(Transformed::yes))?
            .data;
        let (factory, mut arguments, filter) = compile_call(&call, label, &self.input, self.state.execution_props())?;
        if aggregate::state_kind(function) == Some(aggregate::StateKind::Count) {
            // `count(*)` needs no column of ones.
            arguments.retain(|argument| {
                argument.downcast_ref::<Literal>().is_none_or(|constant| constant.value().is_null())
            });
        }
        Ok((AggregateInputs { arguments, filter, are_states: false }, factory))
    }

    /// The feed for `ingest`, whose aggregates have the fields `results`; the calls whose states it makes; and its groups.
    fn feed(
        &self,
        name: &str,
        input: &Projection,
        ingest: &Star,
        results: &[FieldRef],
    ) -> Result<(Feed, Vec<Expr>, Shape)> {
        let keys: Vec<Physical> = ingest.keys.iter().map(|key| self.expr(key)).try_collect()?;
        let key_field =
            |(at, key): (usize, &Physical)| Ok(Field::new(format!("key{at}"), key.data_type(&input.schema)?, true));
        let mut fields = keys.iter().enumerate().map(key_field).collect::<Result<Vec<_>>>()?;
        let count = self.state.udaf("count")?.call(vec![lit(1i64)]);
        let labelled = [(&count, "count(*)")]
            .into_iter()
            .chain(ingest.aggregates.iter().zip(results.iter().map(|field| field.name().as_str())));
        let (mut calls, mut aggregates, mut states) = (Vec::new(), Vec::new(), Vec::new());
        for (call, label) in labelled.unique_by(|(call, _)| *call) {
            let ((inputs, factory), first) = (self.aggregate(call, label)?, fields.len());
            for column in factory()?.state()? {
                fields.push(Field::new(
                    format!("state{}", fields.len() - keys.len()),
                    column.data_type().clone(),
                    true,
                ));
            }
            calls.push(call.clone());
            aggregates.push(inputs);
            states.push(StateColumns { factory, columns: first..fields.len() });
        }
        let layout = Layout { schema: Arc::new(Schema::new(fields)), key_count: keys.len(), aggregates: states };
        let key_fields = ingest
            .keys
            .iter()
            .map(|key| Ok(Field::new("", key.get_type(self.input.as_ref())?, true)))
            .collect::<Result<Vec<_>>>()?;
        let group_fields = key_fields.iter().chain(results.iter().map(AsRef::as_ref)).enumerate();
        let group_fields = group_fields
            .map(|(at, field)| Field::new(format!("group{at}"), field.data_type().clone(), field.is_nullable()));
        let result = |call: &Expr| Output::result(&layout, calls.iter().take_while(|known| *known != call).count());
        let outputs = (0..keys.len()).map(Output::Key).chain(ingest.aggregates.iter().map(result)).collect();
        let groups =
            Shape { schema: Arc::new(Schema::new(group_fields.collect_vec())), outputs, yields: Yield::Groups };
        let filters = ingest.conditions().map(|filter| self.expr(filter)).try_collect()?;
        Ok((
            Feed {
                name: name.into(),
                layout,
                input: input.clone(),
                row_test: None,
                meter: None,
                filters,
                keys,
                key_tests: Vec::new(),
                aggregates,
            },
            calls,
            groups,
        ))
    }
}

fn check_mergeable(call: &AggregateFunction) -> Result<()> {
    let (name, ordered) = (call.func.name(), !call.params.order_by.is_empty());
    if aggregate::is_builtin(&call.func) {
        if matches!(name, "first_value" | "last_value") && !ordered {
            refuse!("{name} without ORDER BY depends on the order in which rows arrive; write {name}(x ORDER BY time)");
        }
    } else if all_default_aggregate_functions().contains(&call.func) {
        refuse!("{name} has no state that can be stored and merged in any order; use it in a plain query");
    } else if ordered || call.params.distinct {
        refuse!("{name} is registered by this program, and such an aggregate takes no DISTINCT or ORDER BY in a view");
    }
    Ok(())
}

fn direct_shape(plan: &LogicalPlan, outputs: &[Option<Expr>], ingest: &Star, groups: &Shape) -> Option<Shape> {
    let pick = |output: &Option<Expr>| {
        ingest.keys.iter().chain(&ingest.aggregates).position(|column| Some(column) == output.as_ref())
    };
    let picks: Vec<usize> = outputs.iter().map(pick).collect::<Option<_>>()?;
    let fields = picks
        .iter()
        .zip(plan.schema().fields())
        .map(|(&at, field)| groups.schema.field(at).clone().with_name(field.name()));
    Some(Shape {
        schema: Arc::new(Schema::new(fields.collect_vec())),
        outputs: picks.iter().map(|&at| groups.outputs[at].clone()).collect(),
        yields: Yield::Groups,
    })
}

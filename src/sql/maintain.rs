//! `ANALYZE`, `VACUUM` and `REBUILD`, as statements and as functions.

use std::sync::{Arc, Weak};

use arrow::array::{AsArray, BooleanArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, UInt64Type};
use async_trait::async_trait;
use datafusion::catalog::TableProvider;
use datafusion::dataframe::DataFrame;
use datafusion::datasource::provider_as_source;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::async_udf::{AsyncScalarUDF, AsyncScalarUDFImpl};
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlanBuilder, ScalarFunctionArgs, ScalarUDFImpl, Signature, TypeSignature, Volatility,
    lit,
};
use itertools::Itertools;

use super::{Context, api_name};
use crate::arrays::stable_hashes;
use crate::catalog::{ColumnId, ColumnStatistics, Id, Statistics};
use crate::dialect::Job;
use crate::error::{Error, ErrorKind, Result, code, refuse};
use crate::provider::{Shared, TableSource, ViewSource};
use crate::storage::{Edit, Relation};
use crate::write::rebuild_view;

impl Context {
    /// Does the job for the named tables and views, or for all. A table brings its continuous views along.
    pub(super) async fn maintain(&self, job: Job, names: &[String]) -> Result<()> {
        self.engine().storage.check_writable()?;
        if self.transaction().is_some() && job != Job::Analyze {
            refuse!(code::ACTIVE_TRANSACTION => "VACUUM and REBUILD can't run inside a transaction");
        }
        let mut ids: Vec<Id> =
            if names.is_empty() { self.pin.published().map(Relation::id).collect() } else { Vec::new() };
        for name in names {
            match (self.pin.named(name), job) {
                (None, _) => return Err(Error::no_relation("table or view", name)),
                (Some(Relation::PlainView(_)), _) => refuse!("{name} is an ordinary view, which stores nothing"),
                (Some(Relation::Table(_)), Job::Rebuild) => {
                    refuse!("{name} is a table; REBUILD VIEW takes a continuous view")
                }
                (Some(Relation::Table(table)), _) => ids.extend([table.def.id].iter().chain(&table.views)),
                (Some(view), _) => ids.push(view.id()),
            }
        }
        let relations = ids
            .into_iter()
            .unique()
            .filter_map(|id| self.pin.relation(id).ok())
            .filter(|relation| self.pin.is_published(relation))
            .collect_vec();
        if let Job::Vacuum { full, .. } = job {
            let ids = relations.iter().map(|relation| relation.id()).collect_vec();
            self.timeout().limit(self.catalog.access.shared.maintenance.work.vacuum(&ids, full)).await?;
        }
        for relation in relations {
            match (job, relation) {
                (Job::Analyze | Job::Vacuum { analyze: true, .. }, _) => self.analyze(relation).await?,
                (Job::Rebuild, Relation::View(view)) => rebuild_view(self.engine(), &view.def, self.timeout()).await?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Counts the NULLs and distinct values of a table's columns, or of a view's keys.
    async fn analyze(&self, relation: &Relation) -> Result<()> {
        let (state, access) = (self.catalog.statement_state(), self.catalog.access.clone());
        let (provider, ids): (Arc<dyn TableProvider>, Vec<ColumnId>) = match relation {
            Relation::Table(table) => (
                Arc::new(TableSource::new(access, &table.def, &state)?),
                table.def.columns.iter().map(|column| column.id).collect(),
            ),
            Relation::View(stored) => {
                let view = self.engine().views.get(&self.pin, stored.def.id)?;
                (
                    Arc::new(ViewSource::groups(access, &stored.def, &view)),
                    (0..view.layout.key_count as ColumnId).collect(),
                )
            }
            Relation::PlainView(_) => return Ok(()),
        };
        let scan = LogicalPlanBuilder::scan("analyzed", provider_as_source(provider), None)?;
        let columns = ids.into_iter().zip(scan.schema().columns()).zip(scan.schema().fields());
        let columns = columns
            .filter(|(_, field)| stable_hashes(&[new_null_array(field.data_type(), 1)]).is_ok())
            .map(|(column, _)| column)
            .collect_vec();
        let (count, distinct) = (state.udaf("count")?, state.udaf("approx_distinct")?);
        let figures = columns.iter().flat_map(|(_, column)| {
            [&count, &distinct].map(|function| function.call(vec![Expr::Column(column.clone())]))
        });
        let plan = scan.aggregate([] as [Expr; 0], [count.call(vec![lit(1)])].into_iter().chain(figures))?.build()?;
        let batches = DataFrame::new(state, plan).collect().await?;
        let figures = batches
            .iter()
            .flat_map(|batch| batch.columns())
            .map(|figure| Ok(cast(figure, &DataType::UInt64)?.as_primitive::<UInt64Type>().value(0)));
        let figures: Vec<u64> = figures.collect::<Result<_>>()?;
        let Some((&rows, figures)) = figures.split_first() else {
            return Err(Error::internal("an aggregate gave no row"));
        };
        let of_column = |((id, _), figures): (&(ColumnId, _), &[u64])| {
            (*id, ColumnStatistics { nulls: rows - figures[0], distinct: figures[1].min(figures[0]) })
        };
        let statistics =
            Arc::new(Statistics { rows, columns: columns.iter().zip(figures.chunks(2)).map(of_column).collect() });
        self.submit([Edit::Analyzed { relation: relation.id(), statistics }]).await
    }
}

pub const MAINTENANCE_FUNCTIONS: [&str; 3] =
    ["analyze_continuous_view", "vacuum_continuous_view", "rebuild_continuous_view"];

/// Adds YMatrix's three functions. Each acts when its query runs, outside any transaction, and gives true.
pub fn register_maintenance_functions(state: &mut SessionState, shared: &Weak<Shared>) {
    let vacuum = Job::Vacuum { full: false, analyze: false };
    for (name, job) in MAINTENANCE_FUNCTIONS.into_iter().zip([Job::Analyze, vacuum, Job::Rebuild]) {
        let forms = [vec![DataType::Utf8], vec![DataType::Utf8, DataType::Boolean]]
            .into_iter()
            .take(if job == vacuum { 2 } else { 1 });
        let signature = Signature::one_of(forms.map(TypeSignature::Exact).collect(), Volatility::Volatile);
        let function = MaintenanceFunction { name, job, signature, shared: Weak::clone(shared) };
        // A session's own registry accepts any function.
        let _ = state.register_udf(Arc::new(AsyncScalarUDF::new(Arc::new(function)).into_scalar_udf()));
    }
}

#[derive(Debug)]
struct MaintenanceFunction {
    name: &'static str,
    job: Job,
    signature: Signature,
    shared: Weak<Shared>,
}

impl PartialEq for MaintenanceFunction {
    fn eq(&self, other: &Self) -> bool {
        self.job == other.job && self.shared.ptr_eq(&other.shared)
    }
}

impl Eq for MaintenanceFunction {}

impl std::hash::Hash for MaintenanceFunction {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        self.job.hash(hasher);
    }
}

impl ScalarUDFImpl for MaintenanceFunction {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        refuse!("{} can be called only in a select list", self.name)
    }
}

#[async_trait]
impl AsyncScalarUDFImpl for MaintenanceFunction {
    async fn invoke_async_with_args(&self, call: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        let shared = self.shared.upgrade().ok_or_else(|| Error::new(ErrorKind::Closed, "the database is closed"))?;
        let arguments: Vec<_> = call.args.iter().map(|argument| argument.to_array(call.number_rows)).try_collect()?;
        for (row, name) in arguments[0].as_string::<i32>().iter().enumerate() {
            let full = arguments.get(1).is_some_and(|full| full.is_valid(row) && full.as_boolean().value(row));
            let job = if full { Job::Vacuum { full, analyze: false } } else { self.job };
            let context = Context::new(&shared, Arc::clone(&shared.state), None, Default::default()).await?;
            let Some(name) = name else { refuse!("{} needs the name of a view, not NULL", self.name) };
            context.maintain(job, &[api_name(context.pin(), name)?]).await?;
        }
        Ok(ColumnarValue::Array(Arc::new(BooleanArray::from(vec![true; call.number_rows]))))
    }
}

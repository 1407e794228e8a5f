//! What a view's keys say of its table's columns: where a group's rows can be, and how old a group is.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, new_null_array};
use arrow::datatypes::Schema;
use chrono::{DateTime, Utc};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, IsNullExpr, Literal};

use super::CompiledView;
use super::bucket::Bucket;
use crate::arrays::{from_ordinals, ordinals, retype};
use crate::catalog::{Retention, Stride, TableDef};
use crate::error::{Result, refuse};
use crate::storage::ValueRanges;

pub enum KeySource {
    Column(String),
    Bucket(Bucket),
    Other,
}

impl KeySource {
    pub fn of(key: &Expr, input: &Schema) -> Self {
        match key.try_as_col() {
            Some(column) => Self::Column(column.name.clone()),
            None => Bucket::of(key, input).map_or(Self::Other, Self::Bucket),
        }
    }

    fn column(&self) -> Option<&String> {
        match self {
            Self::Column(column) | Self::Bucket(Bucket { column, .. }) => Some(column),
            Self::Other => None,
        }
    }
}

impl CompiledView {
    /// Ranges of the table's columns, as it is now, that hold all rows of the groups with these keys.
    pub fn row_ranges(&self, table: &TableDef, keys: &[ArrayRef]) -> Result<Vec<ValueRanges>> {
        let mut all = Vec::new();
        for (source, values) in self.key_sources.iter().zip(keys) {
            let Some(position) = source.column().and_then(|name| table.position(self.table.column_named(name)?)) else {
                continue;
            };
            let stored = table.schema.field(position).data_type();
            all.extend(match source {
                KeySource::Bucket(bucket) => bucket.ranges(values, position, stored)?,
                _ => ValueRanges::of(position, &retype(values, stored)?)?,
            });
        }
        Ok(all)
    }

    /// The key that says how old a group is, and the input column that it is made from.
    /// Buckets of the table's partition column come before others.
    fn time_key(&self) -> Option<(usize, usize, i64)> {
        let partitioned_by = self.table.partitioning.map(|partitioning| partitioning.column);
        let times = self.key_sources.iter().enumerate().filter_map(|(key, source)| {
            let (at, field) = self.input.schema.fields().find(source.column()?)?;
            Some((
                self.table.column_named(field.name()) != partitioned_by,
                (key, at, Stride::ticks_per_day(field.data_type())?),
            ))
        });
        times.min().map(|(_, time)| time)
    }

    /// The start of the oldest time bucket that `retention` keeps at `now`; `None` if it keeps all.
    pub fn horizon(&self, retention: &Retention, now: DateTime<Utc>) -> Result<Option<i64>> {
        let Some((key, column, ticks_per_day)) = self.time_key() else {
            refuse!(
                "view {} can't have a retention, since none of its keys is a time column, or time_bucket, date_trunc or date_bin of one",
                self.name
            )
        };
        let Some(cutoff) = retention.cutoff(now, ticks_per_day) else { return Ok(None) };
        let mut row: Vec<_> = self
            .input
            .schema
            .fields()
            .iter()
            .map(|field| (field.name(), new_null_array(field.data_type(), 1), true))
            .collect();
        row[column].1 = from_ordinals(vec![cutoff], None, row[column].1.data_type())?;
        let start = self.keys[key]
            .evaluate(&RecordBatch::try_from_iter_with_nullable(row)?)
            .and_then(|start| start.into_array(1));
        // A cutoff that the bucket function can't represent is before any group.
        start.ok().filter(|start| start.null_count() == 0).map(|start| Ok(ordinals(&start)?[0])).transpose()
    }

    /// A horizon as a value of its key, with the key's position.
    pub fn horizon_value(&self, horizon: Option<i64>) -> Result<Option<(usize, ScalarValue)>> {
        let Some((horizon, (key, ..))) = horizon.zip(self.time_key()) else { return Ok(None) };
        let value = from_ordinals(vec![horizon], None, self.layout.schema.field(key).data_type())?;
        Ok(Some((key, ScalarValue::try_from_array(&value, 0)?)))
    }

    /// Passes the groups that a horizon leaves. One with no time never expires.
    pub fn within_horizon(&self, horizon: Option<i64>) -> Result<Option<Arc<dyn PhysicalExpr>>> {
        Ok(self.horizon_value(horizon)?.map(|(key, value)| {
            let time: Arc<dyn PhysicalExpr> = Arc::new(Column::new(self.layout.schema.field(key).name(), key));
            let is_recent = BinaryExpr::new(Arc::clone(&time), Operator::GtEq, Arc::new(Literal::new(value)));
            Arc::new(BinaryExpr::new(Arc::new(is_recent), Operator::Or, Arc::new(IsNullExpr::new(time)))) as _
        }))
    }
}

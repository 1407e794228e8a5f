//! A row's segment is the stable hash of its `DISTRIBUTED BY` columns, modulo the number of segments.

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

use crate::arrays::stable_hashes;
use crate::catalog::TableDef;
use crate::error::Result;

fn segments_of(table: &TableDef, columns: &[ArrayRef]) -> Result<Vec<u16>> {
    Ok(stable_hashes(columns)?.into_iter().map(|hash| (hash % u64::from(table.segments)) as u16).collect())
}

/// The batch's rows, for each segment that gets any.
pub fn split_by_segment(table: &TableDef, batch: RecordBatch) -> Result<Vec<(u16, RecordBatch)>> {
    if table.segments == 1 {
        return Ok(vec![(0, batch)]);
    }
    let mut rows = vec![Vec::new(); table.segments.into()];
    for (row, segment) in
        (0..).zip(segments_of(table, batch.project(&table.positions(&table.distributed_by))?.columns())?)
    {
        rows[usize::from(segment)].push(row);
    }
    (0..)
        .zip(rows)
        .filter(|(_, rows)| !rows.is_empty())
        .map(|(segment, rows)| Ok((segment, take_record_batch(&batch, &UInt32Array::from(rows))?)))
        .collect()
}

/// The only segment that can hold matching rows, if `filters` fix every distribution column.
/// `name_of(i)` is what the filters call the `i`th of those columns.
pub fn segment_holding<'a>(
    table: &TableDef,
    name_of: impl Fn(usize) -> Option<&'a String>,
    filters: &[Expr],
) -> Option<u16> {
    let fixed_value = |(at, position): (usize, usize)| {
        filters.iter().find_map(|filter| match filter {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right })
                if left.try_as_col()?.name == *name_of(at)? =>
            {
                right
                    .as_literal()
                    .filter(|value| value.data_type() == *table.schema.field(position).data_type())?
                    .to_array()
                    .ok()
            }
            _ => None,
        })
    };
    let values =
        table.positions(&table.distributed_by).into_iter().enumerate().map(fixed_value).collect::<Option<Vec<_>>>()?;
    segments_of(table, &values).ok()?.first().copied()
}

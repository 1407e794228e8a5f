//! Applying a filter to stored rows, decoding as little of them as it can.
//!
//! A condition on one column that has a dictionary is tested once for each distinct value. Columns
//! that the filter does not read are decoded only where some row passes.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, NullArray, RecordBatch, UInt32Array, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{FilterBuilder, concat, prep_null_mask_filter};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::expressions::{
    BinaryExpr, CastExpr, Column, InListExpr, IsNotNullExpr, IsNullExpr, LikeExpr, Literal, NotExpr,
};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, conjunction_opt, split_conjunction};
use itertools::Itertools;

use super::Projection;
use crate::arrays::{are_within, batch_of, ordinals, retype};
use crate::error::{Error, Result};
use crate::storage::LazyBatch;

/// One reader's state.
pub struct Selection {
    input: Projection,
    conditions: Vec<Condition>,
    /// Positions in `input`.
    output: Vec<usize>,
    schema: SchemaRef,
}

/// One of the terms that the filter joins with `AND`.
struct Condition {
    expr: Arc<dyn PhysicalExpr>,
    columns: Vec<usize>,
    /// Whether it is quick for any value. A dictionary also has those of rows that are deleted or already left out.
    is_cheap: bool,
    /// The ordinals that pass, if it compares its column with a constant.
    range: Option<RangeInclusive<i64>>,
    /// The last dictionary that was tested. It has no verdicts if that failed, which the rows themselves may not.
    tested: Option<(ArrayRef, Option<Verdicts>)>,
}

struct Verdicts {
    /// For each of a dictionary's values, and then for NULL.
    passes: Vec<bool>,
    /// Set if it is the same for all of them.
    unanimous: Option<bool>,
}

fn passing(verdicts: ColumnarValue, rows: usize) -> Result<BooleanBuffer> {
    let verdicts = verdicts.into_array(rows)?;
    let verdicts = verdicts.as_boolean_opt().ok_or_else(|| Error::internal("a filter is not a boolean"))?;
    Ok(if verdicts.null_count() > 0 { prep_null_mask_filter(verdicts) } else { verdicts.clone() }.into_parts().0)
}

#[recursive::recursive]
fn is_cheap(expr: &Arc<dyn PhysicalExpr>) -> bool {
    let is_test =
        expr.is::<InListExpr>() || expr.is::<LikeExpr>() || expr.is::<IsNullExpr>() || expr.is::<IsNotNullExpr>();
    let is_operator = expr.is::<BinaryExpr>() || expr.is::<NotExpr>() || expr.is::<CastExpr>();
    (is_test || is_operator || expr.is::<Column>() || expr.is::<Literal>()) && expr.children().into_iter().all(is_cheap)
}

fn range_of(expr: &Arc<dyn PhysicalExpr>, schema: &Schema) -> Option<RangeInclusive<i64>> {
    let comparison = expr.downcast_ref::<BinaryExpr>()?;
    let data_type = schema.field(comparison.left().downcast_ref::<Column>()?.index()).data_type();
    let constant = comparison.right().downcast_ref::<Literal>()?.value();
    let is_exact = data_type.is_integer() || matches!(data_type, DataType::Date32 | DataType::Timestamp(..));
    (is_exact && constant.data_type() == *data_type && !constant.is_null()).then_some(())?;
    let constant = ordinals(&constant.to_array().ok()?).ok()?[0];
    Some(match comparison.op() {
        Operator::Eq => constant..=constant,
        Operator::Lt => i64::MIN..=constant.checked_sub(1)?,
        Operator::LtEq => i64::MIN..=constant,
        Operator::Gt => constant.checked_add(1)?..=i64::MAX,
        Operator::GtEq => constant..=i64::MAX,
        _ => return None,
    })
}

/// A batch with `schema`'s positions, of which only those `given` hold anything.
fn sparse_batch(schema: &Schema, given: Vec<(usize, ArrayRef)>, rows: usize) -> Result<RecordBatch> {
    let (field, nothing): (FieldRef, ArrayRef) =
        (Field::new("", DataType::Null, true).into(), Arc::new(NullArray::new(rows)));
    let (mut fields, mut columns) = (vec![field; schema.fields().len()], vec![nothing; schema.fields().len()]);
    for (at, values) in given {
        (fields[at], columns[at]) = (Arc::clone(&schema.fields()[at]), values);
    }
    Ok(batch_of(&Arc::new(Schema::new(fields)), columns, rows)?)
}

impl Verdicts {
    fn of(expr: &Arc<dyn PhysicalExpr>, schema: &Schema, column: usize, dictionary: &ArrayRef) -> Result<Self> {
        let field = schema.field(column);
        let null = new_null_array(field.data_type(), field.is_nullable().into());
        let values = concat(&[&retype(dictionary, field.data_type())?, &null])?;
        let batch = sparse_batch(schema, vec![(column, Arc::clone(&values))], values.len())?;
        let passes = passing(expr.evaluate(&batch)?, values.len())?.iter().collect_vec();
        Ok(Self { unanimous: passes.iter().all_equal_value().ok().copied(), passes })
    }

    fn of_rows(&self, positions: &UInt32Array) -> BooleanBuffer {
        let of_eight = |positions: &[u32]| {
            positions.iter().rev().fold(0, |bits, position| bits << 1 | u8::from(self.passes[*position as usize]))
        };
        let (eights, rest) = positions.values().as_chunks::<8>();
        let bytes: Vec<u8> = eights.iter().map(|eight| of_eight(eight)).chain([of_eight(rest)]).collect();
        let passes = BooleanBuffer::new(bytes.into(), 0, positions.len());
        match positions.nulls() {
            Some(nulls) if self.passes.last() == Some(&true) => &passes | &!nulls.inner(),
            Some(nulls) => &passes & nulls.inner(),
            None => passes,
        }
    }
}

impl Condition {
    /// Where `stored` has the condition's only column, and the verdicts on its dictionary.
    fn verdicts(&mut self, input: &Projection, stored: &LazyBatch) -> Option<(usize, &Verdicts)> {
        let ([column], true) = (&self.columns[..], self.is_cheap) else { return None };
        let position = input.position_in(&stored.schema, *column)?;
        let dictionary = stored.dictionary(position)?;
        if self.tested.as_ref().is_none_or(|(tested, _)| !Arc::ptr_eq(tested, dictionary)) {
            let verdicts = Verdicts::of(&self.expr, &input.schema, *column, dictionary).ok();
            self.tested = Some((Arc::clone(dictionary), verdicts));
        }
        Some((position, self.tested.as_ref()?.1.as_ref()?))
    }
}

impl Selection {
    /// Gives the `output` columns, under `schema`, of the rows that pass a filter on `input`.
    pub fn new(input: &Projection, filter: &Arc<dyn PhysicalExpr>, output: Vec<usize>, schema: SchemaRef) -> Self {
        let condition = |expr: &Arc<dyn PhysicalExpr>| Condition {
            expr: Arc::clone(expr),
            columns: collect_columns(expr).iter().map(|column| column.index()).collect(),
            is_cheap: is_cheap(expr),
            range: range_of(expr, &input.schema),
            tested: None,
        };
        let conditions = split_conjunction(filter).into_iter().map(condition).collect();
        Self { input: input.clone(), conditions, output, schema }
    }

    /// Takes from the rows that are `live`, or from all. `None` if none passes.
    pub fn apply(&mut self, mut stored: LazyBatch, live: Option<BooleanBuffer>) -> Result<Option<RecordBatch>> {
        let Some(kept) = self.select(&mut stored, live)?.filter(|kept| kept.count_set_bits() > 0) else {
            return Ok(None);
        };
        let kept = FilterBuilder::new(&BooleanArray::new(kept, None));
        let kept = if self.output.len() > 1 { kept.optimize() } else { kept }.build();
        let columns = self.output.iter().map(|at| self.input.column(*at, &mut stored, Some(&kept))).try_collect()?;
        Ok(Some(batch_of(&self.schema, columns, kept.count())?))
    }

    fn select(&mut self, stored: &mut LazyBatch, live: Option<BooleanBuffer>) -> Result<Option<BooleanBuffer>> {
        let (mut kept, mut undecided) = (live.unwrap_or_else(|| BooleanBuffer::new_set(stored.rows)), Vec::new());
        for (at, condition) in self.conditions.iter_mut().enumerate() {
            match condition.verdicts(&self.input, stored) {
                Some((_, Verdicts { unanimous: Some(true), .. })) => {}
                Some((_, Verdicts { unanimous: Some(false), .. })) => return Ok(None),
                Some((position, verdicts)) => {
                    let positions = stored.column(position)?.positions;
                    kept &= &verdicts.of_rows(&positions.ok_or_else(|| Error::internal("a page lost its dictionary"))?);
                }
                None => match &condition.range {
                    Some(range) => {
                        let values = self.input.column(condition.columns[0], stored, None)?;
                        kept &= &are_within(&ordinals(&values)?, range);
                        values.nulls().inspect(|nulls| kept &= nulls.inner());
                    }
                    None => undecided.push(at),
                },
            }
            if kept.count_set_bits() == 0 {
                return Ok(None);
            }
        }
        let undecided = undecided.iter().map(|at| &self.conditions[*at]);
        let rest = conjunction_opt(undecided.clone().map(|condition| Arc::clone(&condition.expr)));
        if let Some(rest) = rest {
            let needed = undecided.flat_map(|condition| &condition.columns).unique();
            let given = needed.map(|at| Ok((*at, self.input.column(*at, stored, None)?))).collect::<Result<_>>()?;
            let batch = sparse_batch(&self.input.schema, given, stored.rows)?;
            // A deleted row must not make the filter fail.
            kept &= &passing(rest.evaluate_selection(&batch, &BooleanArray::new(kept.clone(), None))?, stored.rows)?;
        }
        Ok(Some(kept))
    }
}

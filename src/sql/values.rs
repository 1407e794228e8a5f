//! Rows of literals straight to Arrow. Planning each as an expression costs ten times the insert.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Float64Array, Int64Array, NullArray, RecordBatch, StringViewArray};
use arrow::datatypes::{DataType, Schema};

use crate::dialect::{Literal, Literals};
use crate::error::Result;

fn number<N: std::str::FromStr + std::ops::Neg<Output = N>>(literal: &Literal) -> Option<N> {
    let Literal::Number { negative, digits } = literal else { return None };
    digits.parse().ok().map(|number: N| if *negative { -number } else { number })
}

/// A decimal's digits stay text, since as a number they would pass through a float.
fn text<'a>(literal: &'a Literal, target: &DataType) -> Option<Cow<'a, str>> {
    match literal {
        Literal::Text(text, written_as) => written_as.is_none_or(|time| time.is(target)).then_some(text[..].into()),
        Literal::Number { negative, digits } if target.is_decimal() && !digits.contains(['e', 'E']) => {
            Some(if *negative { format!("-{digits}").into() } else { (*digits).into() })
        }
        _ => None,
    }
}

/// One column, if its literals are all of one kind that suits `target`. The table casts it from there.
fn column<'a>(literals: impl ExactSizeIterator<Item = &'a Literal<'a>> + Clone, target: &DataType) -> Option<ArrayRef> {
    fn collect<'a, T, A: FromIterator<Option<T>>>(
        literals: impl Iterator<Item = &'a Literal<'a>>,
        value: impl Fn(&'a Literal<'a>) -> Option<T>,
    ) -> Option<Arc<A>> {
        let values = literals
            .map(|literal| if matches!(literal, Literal::Null) { Some(None) } else { value(literal).map(Some) });
        Some(Arc::new(values.collect::<Option<Vec<_>>>()?.into_iter().collect()))
    }
    Some(match literals.clone().find(|literal| !matches!(literal, Literal::Null)) {
        None => Arc::new(NullArray::new(literals.len())),
        Some(Literal::Number { .. }) if target.is_integer() => collect::<_, Int64Array>(literals, number::<i64>)?,
        Some(Literal::Number { .. }) if target.is_floating() => collect::<_, Float64Array>(literals, number::<f64>)?,
        Some(Literal::Boolean(_)) => collect::<_, BooleanArray>(literals, |literal| {
            if let Literal::Boolean(value) = literal { Some(*value) } else { None }
        })?,
        Some(_) if !target.is_nested() => collect::<_, StringViewArray>(literals, |literal| text(literal, target))?,
        Some(_) => return None,
    })
}

/// The rows as a batch named after the `targets` of `table`; `None` if they need the planner.
pub fn literal_batch(table: &Schema, targets: &[usize], rows: &Literals) -> Result<Option<RecordBatch>> {
    let named_column = |(at, &target): (usize, &usize)| {
        let field = table.field(target);
        Some((field.name(), column(rows.values[at..].iter().step_by(rows.width), field.data_type())?, true))
    };
    let columns =
        (rows.width == targets.len()).then(|| targets.iter().enumerate().map(named_column).collect::<Option<Vec<_>>>());
    Ok(columns.flatten().map(RecordBatch::try_from_iter_with_nullable).transpose()?)
}

//! Rows of literals straight to Arrow. Planning each as an expression costs ten times the insert.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Float64Array, Int64Array, NullArray, RecordBatch, StringViewArray};
use arrow::datatypes::{DataType, Schema};
use datafusion::sql::sqlparser::ast::{Expr, Parens, UnaryOperator, Value};

use crate::error::Result;

enum Literal<'a> {
    Null,
    Number { negative: bool, digits: &'a str },
    Text(&'a str),
    Boolean(bool),
}

fn literal(expr: &Expr) -> Option<Literal<'_>> {
    match expr {
        Expr::Value(value) => match &value.value {
            Value::Null => Some(Literal::Null),
            Value::Number(digits, _) => Some(Literal::Number { negative: false, digits }),
            Value::SingleQuotedString(text) => Some(Literal::Text(text)),
            Value::Boolean(value) => Some(Literal::Boolean(*value)),
            _ => None,
        },
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match literal(expr)? {
            Literal::Number { negative: false, digits } => Some(Literal::Number { negative: true, digits }),
            _ => None,
        },
        _ => None,
    }
}

/// One column, if its literals are all of one kind that suits `target`. The table casts it from there.
fn column(literals: &[Literal], target: &DataType) -> Option<ArrayRef> {
    fn collect<'a, T, A: FromIterator<Option<T>>>(
        literals: &[Literal<'a>],
        value: impl Fn(&Literal<'a>) -> Option<T>,
    ) -> Option<Arc<A>> {
        literals
            .iter()
            .map(|literal| if matches!(literal, Literal::Null) { Some(None) } else { value(literal).map(Some) })
            .collect::<Option<A>>()
            .map(Arc::new)
    }
    fn number<N: std::str::FromStr + std::ops::Neg<Output = N>>(literal: &Literal) -> Option<N> {
        let Literal::Number { negative, digits } = literal else { return None };
        digits.parse().ok().map(|number: N| if *negative { -number } else { number })
    }
    Some(match literals.iter().find(|literal| !matches!(literal, Literal::Null)) {
        None => Arc::new(NullArray::new(literals.len())),
        Some(Literal::Number { .. }) if target.is_integer() => collect::<_, Int64Array>(literals, number::<i64>)?,
        Some(Literal::Number { .. }) if target.is_floating() => collect::<_, Float64Array>(literals, number::<f64>)?,
        Some(Literal::Text(_)) if !target.is_nested() => {
            collect::<_, StringViewArray>(
                literals,
                |literal| if let Literal::Text(text) = literal { Some(*text) } else { None },
            )?
        }
        Some(Literal::Boolean(_)) => collect::<_, BooleanArray>(literals, |literal| {
            if let Literal::Boolean(value) = literal { Some(*value) } else { None }
        })?,
        _ => return None,
    })
}

/// The rows as a batch named after the `targets` of `table`; `None` if they need the planner.
pub fn literal_batch(table: &Schema, targets: &[usize], rows: &[Parens<Vec<Expr>>]) -> Result<Option<RecordBatch>> {
    let named_column = |(at, &target): (usize, &usize)| {
        let (literals, field) =
            (rows.iter().map(|row| literal(&row.content[at])).collect::<Option<Vec<_>>>()?, table.field(target));
        Some((field.name(), column(&literals, field.data_type())?, true))
    };
    let columns = targets.iter().enumerate().map(named_column).collect::<Option<Vec<_>>>();
    Ok(columns.map(RecordBatch::try_from_iter_with_nullable).transpose()?)
}

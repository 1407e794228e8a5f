//! `min` and `max`. State: the value. NaN is above every number.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowNumericType, AsArray, Float64Array, PrimitiveArray, StringViewArray, downcast_primitive_array,
};
use arrow::compute;
use arrow::datatypes::{DataType, Float64Type};
use datafusion::error::Result;

use super::domain::{Domain, Kept, kept_key, with_domain};
use super::{Aggregator, Removal, Rows};
use crate::arrays::float_bounds;

pub fn aggregator<const MAX: bool>(data_type: &DataType) -> Result<Box<dyn Aggregator>> {
    Ok(with_domain!(data_type, domain => Box::new(Extreme::<_, MAX> { domain, best: Vec::new(), heap_bytes: 0 })))
}

struct Extreme<D: Domain, const MAX: bool> {
    domain: D,
    best: Vec<Kept<D>>,
    heap_bytes: usize,
}

impl<D: Domain, const MAX: bool> Extreme<D, MAX> {
    fn offer(&mut self, values: &ArrayRef, rows: &Rows) -> Result<()> {
        let column = self.domain.read(std::slice::from_ref(values))?;
        let (best, heap_bytes) = (&mut self.best[..], &mut self.heap_bytes);
        rows.non_null(values).for_each(|row, group| {
            D::keep_better::<MAX>(&mut best[group], D::key(&column, row), heap_bytes);
        });
        Ok(())
    }
}

/// The array's least or greatest value, where one of Arrow's vectorised kernels can find it.
fn reduced(values: &ArrayRef, max: bool) -> Option<ArrayRef> {
    fn reduce<T: ArrowNumericType>(values: &PrimitiveArray<T>, max: bool) -> Option<ArrayRef> {
        let best = if max { compute::max(values) } else { compute::min(values) };
        Some(Arc::new(PrimitiveArray::<T>::from_iter([best]).with_data_type(values.data_type().clone())))
    }
    if let Some(text) = values.as_string_view_opt() {
        return Some(Arc::new(StringViewArray::from(vec![if max {
            compute::max_string_view(text)
        } else {
            compute::min_string_view(text)
        }])));
    }
    if values.data_type().is_floating() {
        // Arrow's kernels put a NaN with its sign bit set below every number.
        let bounds = float_bounds([&values.as_primitive_opt::<Float64Type>()?.values()[..]]);
        let best = (!bounds.has_nan).then_some(bounds.ends)?.map(|ends| if max { ends.1 } else { ends.0 });
        // They are not vectorised, but they tell the zeros apart.
        if let Some(best) = best.filter(|best| *best != 0.0 && values.null_count() == 0) {
            return Some(Arc::new(Float64Array::from(vec![best])));
        }
    }
    downcast_primitive_array!(values => reduce(values, max), _ => None)
}

impl<D: Domain, const MAX: bool> Aggregator for Extreme<D, MAX> {
    fn resize(&mut self, groups: usize) {
        self.best.resize(groups, None);
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        let values = &arguments[0];
        match rows.non_null(values).is_whole(values).then(|| reduced(values, MAX)).flatten() {
            Some(best) => self.offer(&best, &Rows::ungrouped(1)),
            None => self.offer(values, rows),
        }
    }

    fn removal(&self) -> Removal {
        Removal::Select
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        self.offer(&states[0], rows)
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        self.domain.write(self.best.iter().map(kept_key::<D>))
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        Ok(Arc::clone(&states[0]))
    }

    fn size(&self) -> usize {
        size_of::<Kept<D>>() * self.best.capacity() + self.heap_bytes
    }
}

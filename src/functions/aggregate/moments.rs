//! Variance, covariance, correlation and regression, from centred moments.
//!
//! State: the count, each variable's mean and sum of squared deviations and, for two variables, the
//! sum of products of deviations. Centring (Welford's update, Chan's merge) keeps values far from
//! zero from cancelling.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use datafusion::error::Result;

use super::{Aggregator, Rows};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Statistic {
    VarSamp,
    VarPop,
    StddevSamp,
    StddevPop,
    CovarSamp,
    CovarPop,
    Corr,
    Slope,
    Intercept,
    Count,
    R2,
    AvgX,
    AvgY,
    Sxx,
    Syy,
    Sxy,
}

impl Statistic {
    pub fn has_one_variable(self) -> bool {
        matches!(self, Self::VarSamp | Self::VarPop | Self::StddevSamp | Self::StddevPop)
    }

    /// The first argument is `y`, as in `regr_slope(y, x)`.
    fn of(self, [n, mean_y, syy, mean_x, sxx, sxy]: [f64; 6]) -> Option<f64> {
        let (enough, value) = match self {
            Self::Count => return Some(n),
            Self::VarSamp => (n > 1.0, syy / (n - 1.0)),
            Self::VarPop => (true, syy / n),
            Self::StddevSamp => (n > 1.0, (syy / (n - 1.0)).sqrt()),
            Self::StddevPop => (true, (syy / n).sqrt()),
            Self::CovarSamp => (n > 1.0, sxy / (n - 1.0)),
            Self::CovarPop => (true, sxy / n),
            Self::Corr => (sxx != 0.0 && syy != 0.0, correlation(sxx, syy, sxy)),
            Self::Slope => (sxx != 0.0, sxy / sxx),
            Self::Intercept => (sxx != 0.0, mean_y - sxy / sxx * mean_x),
            Self::R2 => (sxx != 0.0, if syy == 0.0 { 1.0 } else { correlation(sxx, syy, sxy).powi(2) }),
            Self::AvgX => (true, mean_x),
            Self::AvgY => (true, mean_y),
            Self::Sxx => (true, sxx),
            Self::Syy => (true, syy),
            Self::Sxy => (true, sxy),
        };
        (n > 0.0 && enough).then_some(value)
    }
}

fn correlation(sxx: f64, syy: f64, sxy: f64) -> f64 {
    let product = sxx * syy;
    // One root rounds less; two can't overflow.
    (sxy / if product.is_normal() { product.sqrt() } else { sxx.sqrt() * syy.sqrt() }).clamp(-1.0, 1.0)
}

pub fn aggregator(statistic: Statistic) -> Box<dyn Aggregator> {
    match statistic.has_one_variable() {
        true => Box::new(Moments::<3> { statistic, slots: Vec::new() }),
        false => Box::new(Moments::<6> { statistic, slots: Vec::new() }),
    }
}

/// Keeps the first `N` of: count, mean y, Syy, mean x, Sxx, Sxy.
struct Moments<const N: usize> {
    statistic: Statistic,
    slots: Vec<[f64; N]>,
}

fn floats(array: &ArrayRef) -> &[f64] {
    array.as_primitive::<Float64Type>().values()
}

impl<const N: usize> Moments<N> {
    #[inline]
    fn add(slot: &mut [f64], y: f64, x: f64) {
        slot[0] += 1.0;
        let share = 1.0 / slot[0];
        let dy = y - slot[1];
        slot[1] += dy * share;
        let dy_after = y - slot[1];
        slot[2] += dy * dy_after;
        if N == 6 {
            let dx = x - slot[3];
            slot[3] += dx * share;
            slot[4] += dx * (x - slot[3]);
            slot[5] += dx * dy_after;
        }
    }

    fn combine(slot: &mut [f64], other: &[f64]) {
        if slot[0] == 0.0 {
            return slot.copy_from_slice(other);
        }
        if other[0] == 0.0 {
            return;
        }
        let share = other[0] / (slot[0] + other[0]);
        let weight = slot[0] * share;
        slot[0] += other[0];
        let dy = other[1] - slot[1];
        slot[1] += dy * share;
        slot[2] += other[2] + dy * dy * weight;
        if N == 6 {
            let dx = other[3] - slot[3];
            slot[3] += dx * share;
            slot[4] += other[4] + dx * dx * weight;
            slot[5] += other[5] + dx * dy * weight;
        }
    }
}

impl<const N: usize> Aggregator for Moments<N> {
    fn resize(&mut self, groups: usize) {
        self.slots.resize(groups, [0.0; N]);
    }

    fn update(&mut self, arguments: &[ArrayRef], rows: &Rows) -> Result<()> {
        let (y, x) = (cast(&arguments[0], &DataType::Float64)?, cast(&arguments[N / 6], &DataType::Float64)?);
        let (rows, y, x) = (rows.non_null(&y).non_null(&x), floats(&y), floats(&x));
        rows.fold(&mut self.slots, |slot, row| Self::add(slot, y[row], x[row]));
        Ok(())
    }

    fn merge(&mut self, states: &[ArrayRef], rows: &Rows) -> Result<()> {
        let columns: [&[f64]; N] = std::array::from_fn(|at| floats(&states[at]));
        rows.fold(&mut self.slots, |slot, row| Self::combine(slot, &columns.map(|column| column[row])));
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ArrayRef>> {
        Ok((0..N)
            .map(|at| Arc::new(Float64Array::from_iter_values(self.slots.iter().map(|slot| slot[at]))) as ArrayRef)
            .collect())
    }

    fn finish(&self, states: &[ArrayRef]) -> Result<ArrayRef> {
        let columns: Vec<&[f64]> = states.iter().map(floats).collect();
        let moments = |row: usize| std::array::from_fn(|at| columns.get(at).map_or(0.0, |column| column[row]));
        let results: Float64Array = (0..states[0].len()).map(|row| self.statistic.of(moments(row))).collect();
        Ok(if self.statistic == Statistic::Count { cast(&results, &DataType::UInt64)? } else { Arc::new(results) })
    }

    fn size(&self) -> usize {
        size_of::<[f64; N]>() * self.slots.capacity()
    }
}

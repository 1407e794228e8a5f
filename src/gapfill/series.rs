//! The rows of each series, with its gaps, and the values that fill them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal256Array, Float64Array, RecordBatch, UInt64Array};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{SortColumn, SortOptions, cast, is_not_null, lexsort_to_indices, take, take_record_batch};
use arrow::datatypes::{DataType, Decimal256Type, Float64Type, i256};
use itertools::{EitherOrBoth, Itertools};

use crate::arrays::{comparator, from_ordinals, ordinals};
use crate::error::Result;
use crate::functions::aggregate::interpolate;

#[derive(Clone, Copy)]
pub enum Fill {
    Carry { over_nulls: bool },
    Interpolate,
}

/// The groups' columns are their keys, and then values. A value with no fill is NULL in a gap.
#[derive(Clone)]
pub struct Columns {
    pub keys: usize,
    /// Which key is the time bucket. The others make the series.
    pub bucket: usize,
    pub fills: Vec<(usize, Fill)>,
}

/// In order of series, then time.
pub struct Groups {
    batch: RecordBatch,
    pub times: Vec<Option<i64>>,
    pub series: Vec<Range<usize>>,
    /// For each column that is carried over NULLs, each group's latest in its series that has a value.
    latest: Vec<Vec<Option<usize>>>,
}

/// An output row. Positions are among the groups.
pub struct Row {
    time: Option<i64>,
    series: usize,
    /// `None` in a gap.
    own: Option<usize>,
    before: Option<usize>,
    after: Option<usize>,
}

fn pick(values: &ArrayRef, rows: impl Iterator<Item = Option<usize>>) -> Result<ArrayRef> {
    Ok(take(values, &rows.map(|row| Some(row? as u64)).collect::<UInt64Array>(), None)?)
}

impl Groups {
    pub fn sorted(groups: &RecordBatch, columns: &Columns) -> Result<Self> {
        let of_series = |batch: &RecordBatch| {
            (0..columns.keys)
                .filter(|key| *key != columns.bucket)
                .map(|key| Arc::clone(batch.column(key)))
                .collect_vec()
        };
        let ascending =
            |values| SortColumn { values, options: Some(SortOptions { descending: false, nulls_first: false }) };
        let order = of_series(groups)
            .into_iter()
            .chain([Arc::clone(groups.column(columns.bucket))])
            .map(ascending)
            .collect_vec();
        let batch = take_record_batch(groups, &lexsort_to_indices(&order, None)?)?;
        let (keys, count, buckets) = (of_series(&batch), batch.num_rows(), batch.column(columns.bucket));
        let compare = comparator(&keys, &keys)?;
        let firsts = (0..count).filter(|row| *row == 0 || compare(row - 1, *row).is_ne());
        let mut series = firsts.chain([count]).tuple_windows().map(|(first, end)| first..end).collect_vec();
        // With no other keys there is one series, even if it is all gaps.
        series.extend((keys.is_empty() && count == 0).then_some(0..0));
        let mut latest = vec![Vec::new(); batch.num_columns()];
        for (column, _) in columns.fills.iter().filter(|(_, fill)| matches!(fill, Fill::Carry { over_nulls: true })) {
            let nulls = batch.column(*column).logical_nulls();
            let step = |latest: &mut Option<usize>, row| {
                *latest = nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then_some(row).or(*latest);
                Some(*latest)
            };
            latest[*column] = series.iter().flat_map(|rows| rows.clone().scan(None, step)).collect();
        }
        let times =
            ordinals(buckets)?.iter().enumerate().map(|(row, time)| buckets.is_valid(row).then_some(*time)).collect();
        Ok(Self { batch, times, series, latest })
    }

    /// A series' own rows, among them any outside the range, and its gaps.
    pub fn rows(self: Arc<Self>, series: Range<usize>, starts: Arc<[i64]>) -> impl Iterator<Item = Row> + Send {
        let (groups, mut next) = (Arc::clone(&self), series.start);
        let starts = (0..starts.len()).map(move |at| starts[at]);
        let order = move |row: &usize, start: &i64| {
            groups.times[*row].map_or(std::cmp::Ordering::Greater, |time| time.cmp(start))
        };
        series.clone().merge_join_by(starts, order).map(move |row| {
            let (before, after) = ((next > series.start).then(|| next - 1), (next < series.end).then_some(next));
            let (time, own) = match row {
                EitherOrBoth::Right(start) => (Some(start), None),
                EitherOrBoth::Left(own) | EitherOrBoth::Both(own, _) => (self.times[own], Some(own)),
            };
            next += usize::from(own.is_some());
            Row { time, series: series.start, own, before, after }
        })
    }

    pub fn column(&self, column: usize, rows: &[Row], columns: &Columns) -> Result<ArrayRef> {
        let values = self.batch.column(column);
        match columns.fills.iter().find(|(filled, _)| *filled == column).map(|(_, fill)| fill) {
            _ if column == columns.bucket => {
                let times = rows.iter().map(|row| row.time.unwrap_or_default()).collect();
                Ok(from_ordinals(times, Some(rows.iter().map(|row| row.time.is_some()).collect()), values.data_type())?)
            }
            _ if column < columns.keys => pick(values, rows.iter().map(|row| Some(row.series))),
            None => pick(values, rows.iter().map(|row| row.own)),
            Some(Fill::Carry { over_nulls: false }) => pick(values, rows.iter().map(|row| row.own.or(row.before))),
            Some(Fill::Carry { over_nulls: true }) => {
                pick(values, rows.iter().map(|row| self.latest[column][row.own.or(row.before)?]))
            }
            Some(Fill::Interpolate) => {
                let own = pick(values, rows.iter().map(|row| row.own))?;
                Ok(zip(&is_not_null(&own)?, &own, &cast(&self.interpolated(values, rows)?, values.data_type())?)?)
            }
        }
    }

    /// For each gap between two values, the value on the line through them. Exact types are rounded.
    fn interpolated(&self, values: &ArrayRef, rows: &[Row]) -> Result<ArrayRef> {
        let wide = match values.data_type() {
            float if float.is_floating() => DataType::Float64,
            DataType::Decimal32(_, scale) | DataType::Decimal64(_, scale) | DataType::Decimal128(_, scale) => {
                DataType::Decimal256(76, *scale)
            }
            _ => DataType::Decimal256(76, 0),
        };
        let (before, after) = (
            cast(&pick(values, rows.iter().map(|row| row.before))?, &wide)?,
            cast(&pick(values, rows.iter().map(|row| row.after))?, &wide)?,
        );
        // How far the gap is from the value before it, and how far the one after it is.
        let distances = |row: &Row| {
            let (first, last) = (self.times[row.before.filter(|_| row.own.is_none())?]?, self.times[row.after?]?);
            Some((i128::from(row.time?) - i128::from(first), i128::from(last) - i128::from(first)))
        };
        if wide == DataType::Float64 {
            let line = |((first, last), row): ((Option<f64>, Option<f64>), &Row)| {
                let (part, whole) = distances(row)?;
                Some(interpolate(first?, last?, part as f64 / whole as f64))
            };
            return Ok(Arc::new(
                before
                    .as_primitive::<Float64Type>()
                    .iter()
                    .zip(after.as_primitive::<Float64Type>())
                    .zip(rows)
                    .map(line)
                    .collect::<Float64Array>(),
            ));
        }
        let line = |((first, last), row): ((Option<i256>, Option<i256>), &Row)| {
            let (part, whole) = distances(row).map(|(part, whole)| (i256::from_i128(part), i256::from_i128(whole)))?;
            let twice = (first? * (whole - part) + last? * part) * i256::from(2) / whole;
            Some((twice + twice.signum()) / i256::from(2))
        };
        let line: Decimal256Array = before
            .as_primitive::<Decimal256Type>()
            .iter()
            .zip(after.as_primitive::<Decimal256Type>())
            .zip(rows)
            .map(line)
            .collect();
        Ok(Arc::new(line.with_data_type(wide)))
    }
}

//! Values of any type as keys that Rust can compare, for the aggregates that keep a best value.
//!
//! The keys live in memory only. States hold the values in their own types.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryViewArray, Decimal128Array, new_null_array};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Decimal128Type};
use arrow::row::{RowConverter, SortField};
use datafusion::error::Result;

use crate::arrays::{canonical_floats, from_ordinals, ordinals};

pub trait Domain: Sized + Send + 'static {
    type Key: ?Sized + Ord + ToOwned<Owned: Clone + Send> + 'static;
    type Column;

    fn read(&self, arrays: &[ArrayRef]) -> Result<Self::Column>;

    fn key(column: &Self::Column, row: usize) -> &Self::Key;

    fn write<'a>(&self, keys: impl Iterator<Item = Option<&'a Self::Key>>) -> Result<Vec<ArrayRef>>;

    /// Bytes that an owned key holds outside itself.
    fn heap_bytes(_: &Self::Key) -> usize {
        0
    }

    /// Keeps the greater of the two, or the lesser.
    #[inline]
    fn keep_better<const MAX: bool>(best: &mut Kept<Self>, key: &Self::Key, heap_bytes: &mut usize) {
        if kept_key::<Self>(best).is_none_or(|best| if MAX { key > best } else { key < best }) {
            keep::<Self>(best, Some(key), heap_bytes);
        }
    }
}

/// A key kept for a group, or NULL.
pub type Kept<D> = Option<<<D as Domain>::Key as ToOwned>::Owned>;

#[inline]
pub fn kept_key<D: Domain>(kept: &Kept<D>) -> Option<&D::Key> {
    kept.as_ref().map(std::borrow::Borrow::borrow)
}

/// Replaces a kept key, reusing its allocation, and keeps `heap_bytes` up to date.
#[inline]
pub fn keep<D: Domain>(kept: &mut Kept<D>, key: Option<&D::Key>, heap_bytes: &mut usize) {
    *heap_bytes = *heap_bytes + key.map_or(0, D::heap_bytes) - kept_key::<D>(kept).map_or(0, D::heap_bytes);
    match (kept, key) {
        (Some(owned), Some(key)) => key.clone_into(owned),
        (kept, key) => *kept = key.map(ToOwned::to_owned),
    }
}

/// Evaluates `$body` with `$domain` bound to the fastest domain for one column of `$data_type`.
macro_rules! with_domain {
    ($data_type:expr, $domain:ident => $body:expr) => {{
        use arrow::datatypes::DataType::*;
        use $crate::functions::aggregate::domain;
        match $data_type {
            narrow if $crate::arrays::has_ordinals(narrow) => {
                let $domain = domain::Narrow(narrow.clone());
                $body
            }
            decimal @ Decimal128(..) => {
                let $domain = domain::Decimal(decimal.clone());
                $body
            }
            bytes @ (Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView) => {
                let $domain = domain::Bytes(bytes.clone());
                $body
            }
            other => {
                let $domain = domain::Encoded::new(&[(other.clone(), Default::default())])?;
                $body
            }
        }
    }};
}
pub(super) use with_domain;

/// Any type of up to 64 bits.
pub struct Narrow(pub DataType);

impl Domain for Narrow {
    type Key = i64;
    type Column = ScalarBuffer<i64>;

    fn read(&self, arrays: &[ArrayRef]) -> Result<Self::Column> {
        Ok(ordinals(&arrays[0])?)
    }

    #[inline]
    fn key(column: &Self::Column, row: usize) -> &i64 {
        &column[row]
    }

    /// With no branch, which small groups would make hard to predict.
    #[inline]
    fn keep_better<const MAX: bool>(best: &mut Option<i64>, key: &i64, _: &mut usize) {
        let kept = best.unwrap_or(*key);
        *best = Some(if MAX { kept.max(*key) } else { kept.min(*key) });
    }

    fn write<'a>(&self, keys: impl Iterator<Item = Option<&'a i64>>) -> Result<Vec<ArrayRef>> {
        let (values, valid): (Vec<i64>, Vec<bool>) = keys.map(|key| (key.copied().unwrap_or(0), key.is_some())).unzip();
        Ok(vec![from_ordinals(values, valid.contains(&false).then(|| NullBuffer::from(valid)), &self.0)?])
    }
}

pub struct Decimal(pub DataType);

impl Domain for Decimal {
    type Key = i128;
    type Column = ScalarBuffer<i128>;

    fn read(&self, arrays: &[ArrayRef]) -> Result<Self::Column> {
        Ok(arrays[0].as_primitive::<Decimal128Type>().values().clone())
    }

    #[inline]
    fn key(column: &Self::Column, row: usize) -> &i128 {
        &column[row]
    }

    fn write<'a>(&self, keys: impl Iterator<Item = Option<&'a i128>>) -> Result<Vec<ArrayRef>> {
        Ok(vec![Arc::new(
            keys.map(Option::<&i128>::copied).collect::<Decimal128Array>().with_data_type(self.0.clone()),
        )])
    }
}

/// Text and binary, compared by their bytes.
pub struct Bytes(pub DataType);

impl Domain for Bytes {
    type Key = [u8];
    type Column = BinaryViewArray;

    fn read(&self, arrays: &[ArrayRef]) -> Result<Self::Column> {
        Ok(match self.0.is_string() {
            true => cast(&arrays[0], &DataType::Utf8View)?.as_string_view().clone().to_binary_view(),
            false => cast(&arrays[0], &DataType::BinaryView)?.as_binary_view().clone(),
        })
    }

    #[inline]
    fn key(column: &Self::Column, row: usize) -> &[u8] {
        column.value(row)
    }

    fn write<'a>(&self, keys: impl Iterator<Item = Option<&'a [u8]>>) -> Result<Vec<ArrayRef>> {
        Ok(vec![cast(&keys.collect::<BinaryViewArray>(), &self.0)?])
    }

    fn heap_bytes(key: &[u8]) -> usize {
        key.len()
    }
}

/// Any columns at all, in Arrow's row format, which holds their NULLs and sort directions too.
pub struct Encoded {
    converter: RowConverter,
    null: arrow::row::Rows,
    types: Vec<DataType>,
}

impl Encoded {
    pub fn new(columns: &[(DataType, SortOptions)]) -> Result<Self> {
        let converter = RowConverter::new(
            columns.iter().map(|(of, options)| SortField::new_with_options(of.clone(), *options)).collect(),
        )?;
        let types: Vec<_> = columns.iter().map(|(of, _)| of.clone()).collect();
        let null = converter.convert_columns(&types.iter().map(|of| new_null_array(of, 1)).collect::<Vec<_>>())?;
        Ok(Self { converter, null, types })
    }
}

impl Domain for Encoded {
    type Key = [u8];
    type Column = arrow::row::Rows;

    fn read(&self, arrays: &[ArrayRef]) -> Result<Self::Column> {
        Ok(self.converter.convert_columns(&arrays.iter().map(canonical_floats).collect::<Result<Vec<_>, _>>()?)?)
    }

    #[inline]
    fn key(column: &Self::Column, row: usize) -> &[u8] {
        column.row(row).data()
    }

    fn write<'a>(&self, keys: impl Iterator<Item = Option<&'a [u8]>>) -> Result<Vec<ArrayRef>> {
        let parser = self.converter.parser();
        let keys: Vec<&[u8]> = keys.map(|key| key.unwrap_or(self.null.row(0).data())).collect();
        let columns = self.converter.convert_rows(keys.iter().map(|key| parser.parse(key)))?;
        // The row format gives a dictionary back as its values.
        Ok(columns.iter().zip(&self.types).map(|(column, of)| cast(column, of)).collect::<Result<_, _>>()?)
    }

    fn heap_bytes(key: &[u8]) -> usize {
        key.len()
    }
}

//! Changing an array's label or footprint without changing its values.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, MutableArrayData, RecordBatch, RecordBatchOptions, make_array,
};
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use arrow::error::ArrowError;

/// The type with `map` applied to every type in it that is not a list, struct or map.
pub fn map_leaf_types(data_type: &DataType, map: &dyn Fn(&DataType) -> DataType) -> DataType {
    let field =
        |field: &FieldRef| Arc::new(field.as_ref().clone().with_data_type(map_leaf_types(field.data_type(), map)));
    match data_type {
        DataType::List(item) => DataType::List(field(item)),
        DataType::LargeList(item) => DataType::LargeList(field(item)),
        DataType::FixedSizeList(item, size) => DataType::FixedSizeList(field(item), *size),
        DataType::Map(entries, sorted) => DataType::Map(field(entries), *sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(field).collect()),
        leaf => map(leaf),
    }
}

/// Whether `test` holds for any type that [`map_leaf_types`] would map. It must not hold for `Null`.
pub fn has_leaf_type(data_type: &DataType, test: impl Fn(&DataType) -> bool) -> bool {
    map_leaf_types(data_type, &|leaf| if test(leaf) { DataType::Null } else { leaf.clone() }) != *data_type
}

/// Reads the array's buffers as another type of the same layout, such as a timestamp in another zone.
pub fn retype(array: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    fn relabel(data: ArrayData, to: &DataType) -> Result<ArrayData, ArrowError> {
        if data.data_type() == to {
            return Ok(data);
        }
        let fields = match to {
            DataType::List(item)
            | DataType::LargeList(item)
            | DataType::FixedSizeList(item, _)
            | DataType::Map(item, _) => std::slice::from_ref(item),
            DataType::Struct(fields) => fields,
            _ => &[],
        };
        let children =
            data.child_data().iter().zip(fields).map(|(child, field)| relabel(child.clone(), field.data_type()));
        let children = children.collect::<Result<_, _>>()?;
        data.into_builder().data_type(to.clone()).child_data(children).align_buffers(true).build()
    }
    if array.data_type() == to { Ok(Arc::clone(array)) } else { relabel(array.to_data(), to).map(make_array) }
}

/// [`retype`] for each column.
pub fn retype_batch(batch: &RecordBatch, to: &SchemaRef) -> Result<RecordBatch, ArrowError> {
    if Arc::ptr_eq(batch.schema_ref(), to) {
        return Ok(batch.clone());
    }
    let columns = batch.columns().iter().zip(to.fields()).map(|(column, field)| retype(column, field.data_type()));
    batch_of(to, columns.collect::<Result<_, _>>()?, batch.num_rows())
}

/// The same columns, all taking NULL.
pub fn nullable(schema: &Schema) -> Schema {
    Schema::new(schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true)).collect::<Vec<_>>())
}

/// A batch that keeps its row count even with no columns.
pub fn batch_of(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch, ArrowError> {
    RecordBatch::try_new_with_options(
        Arc::clone(schema),
        columns,
        &RecordBatchOptions::new().with_row_count(Some(rows)),
    )
}

/// The same values, sharing no buffer with a larger array, for keeping or for writing out.
pub fn compact(array: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    match array.data_type() {
        DataType::Utf8View => Ok(Arc::new(array.as_string_view().gc())),
        DataType::BinaryView => Ok(Arc::new(array.as_binary_view().gc())),
        // Its one buffer is all its own already.
        _ if array
            .data_type()
            .primitive_width()
            .is_some_and(|width| array.get_buffer_memory_size() <= width * array.len() + 64) =>
        {
            Ok(Arc::clone(array))
        }
        _ => {
            let source = array.to_data();
            let mut copy = MutableArrayData::new(vec![&source], false, source.len());
            copy.try_extend(0, 0, source.len())?;
            let copy = copy.freeze();
            if copy.child_data().is_empty() {
                return Ok(make_array(copy));
            }
            // Copied views still point into the old buffers.
            let children = copy.child_data().iter().map(|child| Ok(compact(&make_array(child.clone()))?.to_data()));
            let children = children.collect::<Result<_, ArrowError>>()?;
            Ok(make_array(copy.into_builder().child_data(children).build()?))
        }
    }
}

/// [`compact`] for each column.
pub fn compact_batch(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    batch_of(batch.schema_ref(), batch.columns().iter().map(compact).collect::<Result<_, _>>()?, batch.num_rows())
}

/// The bytes that the batch's own rows take, however large the buffers it is a slice of.
pub fn batch_bytes(batch: &RecordBatch) -> usize {
    batch.columns().iter().map(array_bytes).sum()
}

fn array_bytes(array: &ArrayRef) -> usize {
    fn span<O: arrow::array::OffsetSizeTrait>(offsets: &[O]) -> (usize, usize) {
        let (first, last) = (offsets[0].as_usize(), offsets[offsets.len() - 1].as_usize());
        (first, last - first)
    }
    let items = |values: &ArrayRef, (start, length)| 8 * array.len() + array_bytes(&values.slice(start, length));
    match array.data_type() {
        DataType::Utf8View => 16 * array.len() + array.as_string_view().total_buffer_bytes_used(),
        DataType::BinaryView => 16 * array.len() + array.as_binary_view().total_buffer_bytes_used(),
        DataType::List(_) => items(array.as_list::<i32>().values(), span(array.as_list::<i32>().value_offsets())),
        DataType::LargeList(_) => items(array.as_list::<i64>().values(), span(array.as_list::<i64>().value_offsets())),
        DataType::Struct(_) => array.as_struct().columns().iter().map(array_bytes).sum(),
        other => match other.primitive_width() {
            Some(width) => width * array.len(),
            None => array.to_data().get_slice_memory_size().unwrap_or_else(|_| array.get_array_memory_size()),
        },
    }
}

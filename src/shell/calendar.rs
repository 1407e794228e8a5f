//! Finding the dates and times that have no written form. Encoders would give NULL or an error's text for them.

use runfold::arrow::array::{Array, ArrayRef, make_array};
use runfold::arrow::compute::{SortOptions, sort_limit};
use runfold::arrow::datatypes::DataType;
use runfold::arrow::util::display::{ArrayFormatter, FormatOptions};

fn can_write(column: &ArrayRef) -> bool {
    ArrayFormatter::try_new(column, &FormatOptions::new().with_display_error(false))
        .is_ok_and(|formatter| (0..column.len()).all(|row| formatter.value(row).try_to_string().is_ok()))
}

/// Looks at the least and greatest time at each depth, which in a slice of lists may be another row's.
fn can_write_ends(column: &ArrayRef) -> bool {
    use DataType::*;
    let end = |descending| sort_limit(column, Some(SortOptions { descending, nulls_first: false }), Some(1));
    match column.data_type() {
        Date32 | Date64 | Time32(_) | Time64(_) | Timestamp(..) => {
            [false, true].into_iter().all(|descending| end(descending).is_ok_and(|end| can_write(&end)))
        }
        _ => column.to_data().child_data().iter().all(|child| can_write_ends(&make_array(child.clone()))),
    }
}

/// Says what is wrong if the column has one, at any depth.
pub fn check_times(column: &ArrayRef) -> Result<(), String> {
    match can_write_ends(column) || can_write(column) {
        true => Ok(()),
        false => Err(format!("a value of type {} is out of the calendar's range", column.data_type())),
    }
}

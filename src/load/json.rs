//! JSON Lines, as columns of text. Numbers keep their digits, and nested values their JSON.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{BooleanArray, BooleanBufferBuilder};
use arrow::datatypes::{DataType, Field, Schema};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::lines::{Lines, Stretch};
use super::sequential::Emit;
use super::text_column::TextColumn;
use super::{Chunk, ReadOptions, Reading, Rows, Spelling};
use crate::arrays::batch_of;
use crate::catalog::MAX_COLUMNS;
use crate::error::{Error, Result, refuse};

pub fn read(mut lines: Lines, reading: &Arc<Reading>, emit: Emit) -> Result<()> {
    loop {
        if let bytes @ 1.. = lines.whole().len() {
            let (stretch, reading) = (lines.take(bytes), Arc::clone(reading));
            emit(Chunk::new(bytes, move || rows(stretch, &reading.options)))?;
        }
        if !lines.read_more()? {
            return Ok(());
        }
    }
}

#[derive(serde::Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// An object's members in order, repeats and all.
struct Members<'a>(Vec<(Text<'a>, &'a RawValue)>);

impl<'a> Deserialize<'a> for Members<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::with_capacity(16)))
    }
}

impl<'a> Visitor<'a> for Members<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut object: A) -> Result<Self, A::Error> {
        while let Some(member) = object.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

struct Column {
    name: String,
    values: TextColumn,
    absent: BooleanBufferBuilder,
    has_strings: bool,
}

impl Column {
    /// Marks it absent from the rows before `row` that have not given it.
    fn pad_to(&mut self, row: usize) {
        let missing = row - self.values.len();
        (0..missing).for_each(|_| self.values.push(None));
        self.absent.append_n(missing, true);
    }
}

#[derive(Default)]
struct Columns {
    list: Vec<Column>,
    positions: HashMap<String, usize>,
}

impl Columns {
    /// Objects mostly repeat their keys in order, so the `likely` position is tried first.
    fn named(&mut self, name: &str, likely: usize) -> Result<&mut Column> {
        let known = self.list.get(likely).filter(|column| column.name == name).map(|_| likely);
        let position = known.or_else(|| self.positions.get(name).copied()).unwrap_or(self.list.len());
        if position == MAX_COLUMNS {
            refuse!("the objects have over {MAX_COLUMNS} keys, which is the most columns that a table has");
        }
        if position == self.list.len() {
            let (values, absent) = (TextColumn::with_capacity(0, 0), BooleanBufferBuilder::new(0));
            self.list.push(Column { name: name.to_owned(), values, absent, has_strings: false });
            self.positions.insert(name.to_owned(), position);
        }
        Ok(&mut self.list[position])
    }

    fn add(&mut self, line: &str, row: usize, options: &ReadOptions) -> Result<()> {
        let members: Members = serde_json::from_str(line).map_err(|error| {
            let problem = error.to_string().replace(" at line 1 column ", " at character ");
            Error::invalid(format!(
                "it is not one JSON object ({problem}); JSON Lines has one on each line, as jq -c writes them"
            ))
        })?;
        for (at, (Text(name), value)) in members.0.into_iter().enumerate() {
            let column = self.named(&name, at)?;
            if column.values.len() > row {
                refuse!("the key {name} appears twice");
            }
            column.pad_to(row);
            column.absent.append(false);
            match value.get() {
                "null" => column.values.push(None),
                string if string.starts_with('"') => {
                    let Text(text) = serde_json::from_str(string).map_err(Error::invalid)?;
                    let text = Some(text).filter(|text| !options.is_null(text));
                    column.has_strings |= text.is_some();
                    column.values.push(text.as_deref());
                }
                other => column.values.push(Some(other)),
            }
        }
        Ok(())
    }
}

fn rows(stretch: Stretch, options: &ReadOptions) -> Result<Rows> {
    let (text, mut columns, mut starts, mut start) = (stretch.text()?, Columns::default(), Vec::new(), 0);
    for end in memchr::memchr2_iter(b'\n', b'\r', text.as_bytes()) {
        let line = text[start..end].trim_ascii();
        if !line.is_empty() {
            columns.add(line, starts.len(), options).map_err(|error| error.within(stretch.place(start)))?;
            starts.push(start);
        }
        start = end + 1;
    }
    let finish = |mut column: Column| {
        column.pad_to(starts.len());
        let absent = Some(BooleanArray::from(column.absent.finish())).filter(BooleanArray::has_true);
        (
            Field::new(column.name, DataType::LargeUtf8, true),
            column.values.finish(),
            Spelling { has_strings: column.has_strings, absent },
        )
    };
    let (fields, arrays, spellings): (Vec<_>, Vec<_>, Vec<_>) =
        itertools::multiunzip(columns.list.into_iter().map(finish));
    Ok(Rows {
        batch: batch_of(&Arc::new(Schema::new(fields)), arrays.into_iter().collect::<Result<_>>()?, starts.len())?,
        spellings,
        place: Box::new(move |row| stretch.place(starts[row])),
    })
}

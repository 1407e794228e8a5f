//! Rows as a table for people: fitted to the terminal's width, and cut to a screenful.

use std::collections::VecDeque;
use std::io::Write;

use console::{Alignment, measure_text_width, pad_str, style, truncate_str};
use runfold::arrow::array::RecordBatch;
use runfold::arrow::datatypes::Schema;
use runfold::arrow::util::display::{ArrayFormatter, FormatOptions};

use crate::Result;
use crate::output::{counted, escape_controls};

/// A table that is not cut is printed in pieces of this many rows, so that it takes bounded memory.
const PAGE_ROWS: usize = 10_000;
/// Text is narrowed to this before columns are left out.
const NARROWEST: usize = 12;
/// A column's two spaces and its rule.
const PADDING: usize = 3;

/// What a table must fit in. Zero is no limit.
#[derive(Clone, Copy, Default)]
pub struct Room {
    pub width: usize,
    pub rows: usize,
}

/// `None` is NULL.
type Row = Vec<Option<String>>;

pub struct Table {
    header: Row,
    is_text: Vec<bool>,
    is_number: Vec<bool>,
    room: Room,
    first: Vec<Row>,
    last: VecDeque<Row>,
    count: usize,
}

fn width_of(cell: &Option<String>) -> usize {
    cell.as_deref().unwrap_or("NULL").lines().map(measure_text_width).max().unwrap_or(0)
}

fn wrapped(line: &str, width: usize) -> Vec<String> {
    let (mut lines, mut used) = (vec![String::new()], 0);
    for character in line.chars() {
        let own = measure_text_width(character.encode_utf8(&mut [0; 4]));
        if used + own > width {
            lines.push(String::new());
            used = 0;
        }
        lines.last_mut().into_iter().for_each(|line| line.push(character));
        used += own;
    }
    lines
}

impl Table {
    pub fn new(schema: &Schema, room: Room) -> Self {
        let types = || schema.fields().iter().map(|field| field.data_type());
        Self {
            header: schema.fields().iter().map(|field| Some(escape_controls(field.name()).into_owned())).collect(),
            is_text: types().map(|of| !of.is_primitive()).collect(),
            is_number: types().map(|of| of.is_numeric()).collect(),
            room,
            first: Vec::new(),
            last: VecDeque::new(),
            count: 0,
        }
    }

    pub fn add(&mut self, batch: &RecordBatch, out: &mut impl Write) -> Result {
        let options = FormatOptions::new();
        let formatter = |column| Ok((ArrayFormatter::try_new(column, &options)?, column.logical_nulls()));
        let columns = batch.columns().iter().map(|column| formatter(column.as_ref())).collect::<Result<Vec<_>>>()?;
        let row = |at: usize| -> Result<Row> {
            let cells =
                columns.iter().map(|(formatter, nulls)| match nulls.as_ref().is_some_and(|it| it.is_null(at)) {
                    true => Ok(None),
                    false => Ok(Some(escape_controls(&formatter.value(at).try_to_string()?).into_owned())),
                });
            cells.collect()
        };
        let (rows, tail) = (batch.num_rows(), self.room.rows / 2);
        let head = if self.room.rows == 0 { rows } else { rows.min(self.room.rows - tail - self.first.len()) };
        self.first.extend((0..head).map(row).collect::<Result<Vec<_>>>()?);
        self.last.extend((head.max(rows.saturating_sub(tail))..rows).map(row).collect::<Result<Vec<_>>>()?);
        self.last.drain(..self.last.len().saturating_sub(tail));
        self.count += rows;
        if self.room.rows == 0 && self.first.len() >= PAGE_ROWS {
            self.draw(out)?;
            self.first.clear();
        }
        Ok(())
    }

    pub fn finish(self, out: &mut impl Write) -> Result {
        if self.count == 0 || !self.first.is_empty() { self.draw(out) } else { Ok(()) }
    }

    /// The columns to show, with their widths. `None` stands for those left out.
    fn layout(&self) -> Vec<(Option<usize>, usize)> {
        let rows = || [&self.header].into_iter().chain(&self.first).chain(&self.last);
        let natural: Vec<usize> =
            (0..self.header.len()).map(|at| rows().map(|row| width_of(&row[at])).max().unwrap_or(0).max(1)).collect();
        let capped = |shown: &[Option<usize>], cap: usize| -> Vec<(Option<usize>, usize)> {
            let width = |at: usize| if self.is_text[at] { natural[at].min(cap) } else { natural[at] };
            shown.iter().map(|column| (*column, column.map_or(1, width))).collect()
        };
        let fits = |layout: &[(_, usize)]| {
            self.room.width == 0 || layout.iter().map(|(_, width)| width + PADDING).sum::<usize>() < self.room.width
        };
        let count = natural.len();
        let keeping = |kept: usize| -> Vec<Option<usize>> {
            let (left, right) = ((0..kept.div_ceil(2)).map(Some), (count - kept / 2..count).map(Some));
            left.chain((kept < count).then_some(None)).chain(right).collect()
        };
        let shown = (1..=count).rev().map(keeping).find(|shown| fits(&capped(shown, NARROWEST)));
        let shown = shown.unwrap_or_else(|| keeping(count.min(1)));
        let widest = if self.room.width == 0 { usize::MAX } else { self.room.width };
        capped(&shown, (2..=widest).rev().find(|cap| fits(&capped(&shown, *cap))).unwrap_or(2))
    }

    fn draw(&self, out: &mut impl Write) -> Result {
        let layout = self.layout();
        let rule: String =
            layout.iter().map(|(_, width)| format!("+{}", "-".repeat(width + 2))).collect::<String>() + "+";
        // A plan, or one long value, is there to be read in full.
        let wraps = self.header.len() <= 2 && self.count <= 8;
        let draw_row = |out: &mut dyn Write, row: Option<&Row>, is_header: bool| {
            let lines_of = |&(column, width): &(Option<usize>, usize)| -> Vec<String> {
                match row.zip(column).map(|(row, at)| row[at].as_deref()) {
                    None => vec!["…".into()],
                    Some(None) => vec![style("NULL").dim().to_string()],
                    Some(Some(text)) if wraps => text.lines().flat_map(|line| wrapped(line, width)).collect(),
                    Some(Some(text)) => {
                        let cut = |line: &str| match measure_text_width(line) > width {
                            true => truncate_str(line, width, "…").into_owned(),
                            false => line.to_owned(),
                        };
                        text.lines().map(cut).collect()
                    }
                }
            };
            let cells: Vec<_> = layout.iter().map(lines_of).collect();
            for line in 0..cells.iter().map(Vec::len).max().unwrap_or(0).max(1) {
                for (lines, (column, width)) in cells.iter().zip(&layout) {
                    let is_right = !is_header && column.is_some_and(|at| self.is_number[at]);
                    let side = if is_right { Alignment::Right } else { Alignment::Left };
                    let text = pad_str(lines.get(line).map_or("", String::as_str), *width, side, None);
                    write!(out, "| {} ", if is_header { style(text).bold() } else { style(text) })?;
                }
                writeln!(out, "|")?;
            }
            Ok::<_, std::io::Error>(())
        };
        writeln!(out, "{rule}")?;
        draw_row(out, Some(&self.header), true)?;
        writeln!(out, "{rule}")?;
        let (rows, columns) =
            (self.first.len() + self.last.len(), layout.iter().filter(|(at, _)| at.is_some()).count());
        let is_cut = self.room.rows > 0 && rows < self.count;
        let body = self.first.iter().map(Some).chain(is_cut.then_some(None)).chain(self.last.iter().map(Some));
        body.into_iter().try_for_each(|row| draw_row(out, row, false))?;
        if rows > 0 {
            writeln!(out, "{rule}")?;
        }
        if is_cut {
            writeln!(out, "{}, {rows} shown (\\pset rows 0 shows all)", counted(self.count as u64, "row"))?;
        }
        if columns < self.header.len() {
            writeln!(out, "{} columns, {columns} shown (\\pset width 0 shows all)", self.header.len())?;
        }
        Ok(())
    }
}

//! `\plot`: a result as lines over time, or as bars by category.

use std::fmt::Write;

use console::{measure_text_width, pad_str, style, truncate_str};
use itertools::Itertools;
use ratatui_core::buffer::Buffer;
use ratatui_core::layout::Rect;
use ratatui_core::style::{Color, Style};
use ratatui_core::symbols::Marker;
use ratatui_core::widgets::Widget;
use ratatui_widgets::barchart::{Bar, BarChart};
use ratatui_widgets::chart::{Axis, Chart, Dataset, GraphType};
use runfold::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use runfold::arrow::compute::cast;
use runfold::arrow::datatypes::{DataType, Float64Type, TimeUnit};
use runfold::arrow::util::display::array_value_to_string;

use crate::Result;
use crate::output::escape_controls;

const HEIGHT: u16 = 16;
const MAX_BARS: usize = 100;
/// Each series' colour, and its mark where there is no colour.
const PENS: [(u8, char); 8] = [(6, '•'), (3, '+'), (5, 'x'), (2, 'o'), (1, '*'), (4, '#'), (7, '='), (208, '%')];

fn is_time(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(..) | DataType::Date32 | DataType::Date64)
}

/// The type whose integers are a time's place on its axis.
fn seconds_type(time: &DataType) -> DataType {
    if let DataType::Timestamp(_, zone) = time {
        DataType::Timestamp(TimeUnit::Millisecond, zone.clone())
    } else {
        DataType::Timestamp(TimeUnit::Millisecond, None)
    }
}

fn numbers(column: &ArrayRef) -> Result<Vec<Option<f64>>> {
    let column = match column.data_type() {
        time if is_time(time) => cast(&cast(column, &seconds_type(time))?, &DataType::Int64)?,
        _ => column.clone(),
    };
    let floats = cast(&column, &DataType::Float64)?;
    Ok(floats.as_primitive::<Float64Type>().iter().map(|value| value.filter(|value| value.is_finite())).collect())
}

fn label(columns: &[&ArrayRef], row: usize) -> String {
    let cell = |column: &&ArrayRef| match column.is_null(row) {
        true => "NULL".into(),
        false => array_value_to_string(column, row).unwrap_or_default(),
    };
    escape_controls(&columns.iter().map(cell).join(" ")).replace('\n', " ")
}

/// To about three digits of the axis's span.
fn tick(value: f64, span: f64) -> String {
    format!("{value:.*}", (2.0 - span.log10().floor()).clamp(0.0, 12.0) as usize)
}

fn render(widget: impl Widget, width: u16, height: u16) -> Vec<String> {
    let area = Rect::new(0, 0, width, height);
    let mut buffer = Buffer::empty(area);
    widget.render(area, &mut buffer);
    let line = |cells: &[ratatui_core::buffer::Cell]| {
        let stretches = cells.chunk_by(|left, right| left.fg == right.fg).map(|alike| {
            let text: String = alike.iter().map(|cell| cell.symbol()).collect();
            if let Color::Indexed(colour) = alike[0].fg { style(text).color256(colour).to_string() } else { text }
        });
        stretches.collect::<String>().trim_end().to_owned()
    };
    buffer.content().chunks(width.into()).map(line).collect()
}

/// `names` are the columns for x, y and any series. Without them, the result's types decide.
pub fn plot(result: &RecordBatch, names: &[&str], width: u16) -> Result<String> {
    let (schema, width) = (result.schema(), width.max(30));
    let of_type = |at: &usize| schema.field(*at).data_type();
    let position =
        |name: &&str| schema.index_of(name).map_err(|_| format!("the last result has no column named {name}"));
    let (x, ys, series) = match names.iter().map(position).collect::<std::result::Result<Vec<_>, _>>()?[..] {
        [x, y, ref series @ ..] => (x, vec![y], series.to_vec()),
        [_] => return Err("use \\plot, or \\plot X Y [SERIES]".into()),
        [] => {
            let x = (0..result.num_columns()).find(|at| is_time(of_type(at))).unwrap_or(0);
            let (mut ys, mut series): (Vec<_>, Vec<_>) =
                (0..result.num_columns()).filter(|at| *at != x).partition(|at| of_type(at).is_numeric());
            // A time that repeats, and nothing else to tell its rows apart: the first number is a key.
            if is_time(of_type(&x)) && series.is_empty() && ys.len() > 1 {
                let times = numbers(result.column(x))?;
                series.extend((!times.iter().flatten().map(|time| time.to_bits()).all_unique()).then(|| ys.remove(0)));
            }
            (x, ys, series)
        }
    };
    if result.num_rows() == 0 || ys.is_empty() || !ys.iter().all(|y| of_type(y).is_numeric()) {
        return Err("a plot needs rows with a time or a category, and a number".into());
    }
    let series = series.iter().map(|at| result.column(*at)).collect_vec();
    if is_time(of_type(&x)) || (of_type(&x).is_numeric() && result.num_rows() > 30) {
        lines(result, x, &ys, &series, width)
    } else {
        bars(result, &[&[result.column(x)], &series[..]].concat(), ys[0], width)
    }
}

fn lines(result: &RecordBatch, x: usize, ys: &[usize], keys: &[&ArrayRef], width: u16) -> Result<String> {
    let xs = numbers(result.column(x))?;
    let mut series: Vec<(String, Vec<(f64, f64)>)> = Vec::new();
    for &y in ys {
        let column = escape_controls(result.schema_ref().field(y).name());
        for (row, point) in xs.iter().zip(numbers(result.column(y))?).map(|(x, y)| x.zip(y)).enumerate() {
            let name = match (keys, ys) {
                ([], _) => column.to_string(),
                (_, [_]) => label(keys, row),
                _ => format!("{} {column}", label(keys, row)),
            };
            match series.iter().position(|(known, _)| *known == name) {
                Some(at) => series[at].1.extend(point),
                None if series.len() < PENS.len() => series.push((name, Vec::from_iter(point))),
                None => return Err(format!("a plot has at most {} series; filter the query", PENS.len()).into()),
            }
        }
    }
    series.sort_by(|left, right| left.0.cmp(&right.0));
    series.iter_mut().for_each(|(_, points)| points.sort_by(|left, right| left.0.total_cmp(&right.0)));
    let bounds = |pick: fn(&(f64, f64)) -> f64| {
        let (least, greatest) = series.iter().flat_map(|(_, points)| points).map(pick).minmax().into_option()?;
        Some(if least < greatest { [least, greatest] } else { [least - 1.0, greatest + 1.0] })
    };
    let Some((across, up)) = bounds(|point| point.0).zip(bounds(|point| point.1)) else {
        return Err("the last result has only NULLs to plot".into());
    };
    let x_type = result.column(x).data_type();
    let x_label = |value: f64| -> Result<String> {
        if !is_time(x_type) {
            return Ok(tick(value, across[1] - across[0]));
        }
        const DAY: f64 = 86_400_000.0;
        let time = array_value_to_string(&cast(&Int64Array::from(vec![value as i64]), &seconds_type(x_type))?, 0)?;
        Ok(time.replace('T', " ").chars().take(if across[1] - across[0] > 4.0 * DAY { 10 } else { 19 }).collect())
    };
    let steps = |[least, greatest]: [f64; 2], count: u8| {
        (0..=count).map(move |at| least + (greatest - least) * f64::from(at) / f64::from(count))
    };
    let has_marks = series.len() > 1 && !console::colors_enabled();
    let datasets = series.iter().zip(PENS).map(|((_, points), (colour, mark))| {
        let marker = if has_marks { Marker::Custom(mark) } else { Marker::Braille };
        Dataset::default()
            .data(points)
            .graph_type(GraphType::Line)
            .marker(marker)
            .style(Style::new().fg(Color::Indexed(colour)))
    });
    let x_labels = steps(across, if width > 72 { 2 } else { 1 }).map(x_label).collect::<Result<Vec<_>>>()?;
    let chart = Chart::new(datasets.collect())
        .x_axis(
            Axis::default().bounds(across).labels(x_labels).labels_alignment(ratatui_core::layout::Alignment::Right),
        )
        .y_axis(Axis::default().bounds(up).labels(steps(up, 3).map(|value| tick(value, up[1] - up[0]))));
    let legend = series.iter().zip(PENS).map(|((name, _), (colour, mark))| {
        format!("{} {}", style(if has_marks { mark } else { '━' }).color256(colour), truncate_str(name, 30, "…"))
    });
    Ok(format!("{}\n{}\n", render(chart, width, HEIGHT + 2).join("\n"), legend.format("   ")))
}

fn bars(result: &RecordBatch, keys: &[&ArrayRef], y: usize, width: u16) -> Result<String> {
    const STEPS: f64 = 1e6;
    if result.num_rows() > MAX_BARS {
        return Err(format!("a plot has at most {MAX_BARS} bars; add a LIMIT").into());
    }
    let values = numbers(result.column(y))?;
    let texts =
        |columns| (0..values.len()).map(|row| truncate_str(&label(columns, row), 24, "…").into_owned()).collect_vec();
    let (names, figures) = (texts(keys), texts(&[result.column(y)]));
    let widest = |texts: &[String]| texts.iter().map(|text| measure_text_width(text)).max().unwrap_or(0);
    let longest = values.iter().flatten().fold(f64::MIN_POSITIVE, |longest, value| longest.max(value.abs()));
    let bar = |value: &Option<f64>| {
        let colour = if value.is_some_and(f64::is_sign_negative) { 1 } else { PENS[0].0 };
        Bar::new((value.unwrap_or(0.0).abs() / longest * STEPS) as u64).text_value("").style(Color::Indexed(colour))
    };
    let room = width.saturating_sub((widest(&names) + widest(&figures) + 2) as u16).max(1);
    let chart = BarChart::horizontal(values.iter().map(bar).collect_vec()).max(STEPS as u64).bar_gap(0);
    let mut text = String::new();
    for ((name, figure), bar) in names.iter().zip(&figures).zip(render(chart, room, values.len() as u16)) {
        // Colour alone must not carry the sign.
        let bar =
            if figure.starts_with('-') { bar.replace(|block| ('█'..='▏').contains(&block), "░") } else { bar };
        let name = pad_str(name, widest(&names), console::Alignment::Left, None);
        writeln!(text, "{name} {figure:>0$} {bar}", widest(&figures))?;
    }
    Ok(text)
}

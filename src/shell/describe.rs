//! `\d`: what the database holds.

use std::io::Write;
use std::sync::Arc;

use indicatif::{DecimalBytes, HumanCount};
use runfold::Session;
use runfold::arrow::array::{ArrayRef, RecordBatch, StringArray};
use runfold::arrow::datatypes::DataType;
use runfold::arrow::util::display::array_value_to_string;
use runfold::datafusion::common::TableReference;
use runfold::datafusion::common::utils::quote_identifier;

use crate::Result;
use crate::output::{self, escape_controls};
use crate::script::Shell;

/// Text as an SQL string.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// A name as one would type it.
pub fn spelled(name: &str) -> String {
    quote_identifier(name).into_owned()
}

/// A name in quotes, which is safe whatever it is.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A type as PostgreSQL calls it, or else as Arrow does.
pub fn type_name(data_type: &DataType) -> String {
    use DataType::*;
    let name = match data_type {
        Boolean => "boolean",
        Int8 | Int16 | UInt8 => "smallint",
        Int32 | UInt16 => "integer",
        Int64 | UInt32 => "bigint",
        UInt64 => "numeric(20,0)",
        Float16 | Float32 => "real",
        Float64 => "double precision",
        Decimal128(precision, scale) => return format!("numeric({precision},{scale})"),
        Utf8 | LargeUtf8 | Utf8View => "text",
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "bytea",
        Date32 | Date64 => "date",
        Time32(_) | Time64(_) => "time without time zone",
        Timestamp(_, None) => "timestamp without time zone",
        Timestamp(_, Some(_)) => "timestamp with time zone",
        Interval(_) | Duration(_) => "interval",
        List(item) | LargeList(item) | FixedSizeList(item, _) => return format!("{}[]", type_name(item.data_type())),
        other => return other.to_string(),
    };
    name.into()
}

/// A query's rows as text, with NULL empty.
pub async fn rows_of(session: &Session, sql: &str) -> runfold::Result<Vec<Vec<String>>> {
    let batches = session.sql(sql).await?.collect().await?;
    let row =
        |batch: &RecordBatch, at| batch.columns().iter().map(|column| array_value_to_string(column, at)).collect();
    let rows = batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |at| row(batch, at)));
    Ok(rows.collect::<std::result::Result<_, _>>()?)
}

fn count(text: &str) -> String {
    HumanCount(text.parse().unwrap_or(0)).to_string()
}

fn size(text: &str) -> String {
    DecimalBytes(text.parse().unwrap_or(0)).to_string()
}

impl Shell {
    /// `kind` is a `LIKE` pattern.
    pub async fn list(&self, kind: &str) -> Result {
        let sql = format!(
            "SELECT * FROM (
                SELECT i.table_name AS name,
                    CASE WHEN t.name IS NOT NULL THEN 'table' WHEN v.name IS NOT NULL THEN 'continuous view' ELSE 'view' END AS kind,
                    coalesce(t.row_count, v.stored_rows) AS stored_rows, coalesce(t.bytes, v.bytes) AS bytes
                FROM information_schema.tables i
                LEFT JOIN system.tables t ON t.name = i.table_name LEFT JOIN system.views v ON v.name = i.table_name
                WHERE table_schema = 'public'
            ) WHERE kind LIKE '{kind}' ORDER BY name"
        );
        let rows = self.session.sql(&sql).await?.execute_stream().await.map_err(runfold::Error::from)?;
        output::print(rows, self.format, crate::table::Room { rows: 0, ..self.room() }).await.map(drop)
    }

    pub async fn describe(&self, typed: &str) -> Result {
        let (reference, session) = (TableReference::parse_str(typed), &self.session);
        let (name, source) = (
            literal(reference.table()),
            reference.to_vec().iter().map(|part| quoted(part)).collect::<Vec<_>>().join("."),
        );
        let columns = session.describe(&format!("SELECT * FROM {source}")).await?.columns.ok_or("it has no columns")?;
        let defaults =
            rows_of(session, &format!("SELECT default_sql FROM system.columns WHERE table_name = {name}")).await?;
        let text = |value: &dyn Fn(usize) -> String| -> ArrayRef {
            Arc::new(StringArray::from_iter_values((0..columns.fields().len()).map(value)))
        };
        let is_table = !defaults.is_empty() && reference.schema().is_none_or(|schema| schema == "public");
        let mut listing = vec![
            ("column", text(&|at| columns.field(at).name().clone())),
            ("type", text(&|at| type_name(columns.field(at).data_type()))),
        ];
        if is_table {
            listing
                .push(("nullable", text(&|at| if columns.field(at).is_nullable() { "" } else { "not null" }.into())));
            listing.push(("default", text(&|at| defaults.get(at).map(|row| row[0].clone()).unwrap_or_default())));
        }
        let room = crate::table::Room { rows: 0, ..self.room() };
        output::print(output::stream_of(RecordBatch::try_from_iter(listing)?), self.format, room).await?;
        let facts =
            if is_table { table_facts(session, &name).await? } else { view_facts(session, &name, &source).await? };
        for (label, value) in facts.iter().filter(|(_, value)| !value.is_empty()) {
            writeln!(std::io::stdout(), "{label}: {}", escape_controls(value))?;
        }
        Ok(())
    }
}

async fn table_facts(session: &Session, name: &str) -> Result<Vec<(&'static str, String)>> {
    let sql = format!(
        "SELECT row_count, parts, bytes, primary_key, distributed_by, partitioned_by, sort_key, retention,
            (SELECT string_agg(name, ', ' ORDER BY name) FROM system.views WHERE table_name = {name}), error
        FROM system.tables WHERE name = {name}"
    );
    let mut facts = rows_of(session, &sql).await?.concat();
    if let [rows, _, bytes, ..] = &mut facts[..] {
        (*rows, *bytes) = (count(rows), size(bytes));
    }
    let labels = [
        "Rows",
        "Parts",
        "Bytes",
        "Primary key",
        "Distributed by",
        "Partitioned by",
        "Sorted by",
        "Retention",
        "Views",
        "Error",
    ];
    Ok(labels.into_iter().zip(facts).collect())
}

async fn view_facts(session: &Session, name: &str, source: &str) -> Result<Vec<(&'static str, String)>> {
    let sql = format!(
        "SELECT definition, runs, v.bytes, v.retention, v.error, row_count
        FROM system.views v JOIN system.tables t ON t.name = table_name WHERE v.name = {name}"
    );
    let [definition, runs, bytes, retention, error, table_rows] = &rows_of(session, &sql).await?.concat()[..] else {
        let sql = format!("SELECT definition FROM information_schema.views WHERE table_name = {name}");
        return Ok(vec![("Definition", rows_of(session, &sql).await?.concat().concat())]);
    };
    let groups = rows_of(session, &format!("SELECT count(*) FROM {source}")).await?.concat().concat();
    let ratio = Some(table_rows.parse::<f64>()? / groups.parse::<f64>()?).filter(|ratio| ratio.is_finite());
    Ok(vec![
        ("Definition", definition.clone()),
        ("Groups", count(&groups)),
        ("Runs", count(runs)),
        ("Bytes", size(bytes)),
        ("Table rows per group", ratio.map(|ratio| format!("{ratio:.1}")).unwrap_or_default()),
        ("Retention", retention.clone()),
        ("Error", error.clone()),
    ])
}

//! From `CREATE TABLE`'s columns and clauses to a definition.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, new_null_array};
use arrow::datatypes::{DataType, Field, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit, Schema};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{DdlStatement, LogicalPlan, cast};
use datafusion::sql::sqlparser::ast::{self, ColumnOption, TableConstraint};
use itertools::Itertools;

use crate::arrays::{ordinals, stable_hashes};
use crate::catalog::{
    ColumnDef, ColumnId, Id, MAX_COLUMNS, Partitioning, ROW_ID_NAME, Retention, SortColumn, Stride, TableDef,
    stored_type,
};
use crate::dialect::{self, Options, PartitionBy, TableClauses};
use crate::error::{Error, Result, refuse};
use crate::functions::{DEFAULT_ORIGIN_DAY, session_zone};
use crate::storage::check_storable;

const DEFAULT_SEGMENTS: u16 = 8;
const MAX_SEGMENTS: u16 = 256;
const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);

/// Checks a table's columns, and gives them their stored types.
pub(super) fn stored_schema<'a>(columns: impl IntoIterator<Item = &'a Field>) -> Result<Arc<Schema>> {
    let (mut fields, mut names) = (Vec::new(), HashSet::new());
    for field in columns {
        if field.name() == ROW_ID_NAME {
            refuse!("the column name {ROW_ID_NAME} is reserved");
        }
        if !names.insert(field.name()) {
            refuse!("column {} appears more than once", field.name());
        }
        let data_type = stored_type(field.data_type());
        check_storable(&format!("column {}", field.name()), &data_type)?;
        fields.push(Field::new(field.name(), data_type, field.is_nullable()));
    }
    if !(1..=MAX_COLUMNS).contains(&fields.len()) {
        refuse!("a table has from 1 to {MAX_COLUMNS} columns");
    }
    Ok(Arc::new(Schema::new(fields)))
}

/// A table of these columns with one segment and no defaults.
pub(super) fn table_def(name: &str, columns: &Schema) -> Result<TableDef> {
    let schema = stored_schema(columns.fields().iter().map(AsRef::as_ref))?;
    let next_column = schema.fields().len() as ColumnId;
    Ok(TableDef {
        id: Id::random(),
        name: name.to_owned(),
        version: 0,
        schema,
        columns: (0..next_column).map(ColumnDef::plain).collect(),
        next_column,
        distributed_by: Vec::new(),
        segments: 1,
        primary_key: Vec::new(),
        sort_key: Vec::new(),
        partitioning: None,
        retention: None,
    })
}

/// The declared columns. DataFusion gives their types, and refuses the clauses that it does not know.
pub(super) async fn declared_columns(state: &SessionState, mut create: ast::CreateTable) -> Result<Schema> {
    create.constraints.clear();
    create
        .columns
        .iter_mut()
        .for_each(|column| column.options.retain(|option| !matches!(option.option, ColumnOption::PrimaryKey(_))));
    match dialect::plan_ast(state, ast::Statement::CreateTable(create)).await? {
        LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(declared)) => Ok(declared.input.schema().as_arrow().clone()),
        _ => Err(Error::internal("CREATE TABLE was planned as something else")),
    }
}

pub(super) fn default_of(column: &ast::ColumnDef) -> Result<Option<String>> {
    let mut default = None;
    for option in &column.options {
        match &option.option {
            ColumnOption::Null | ColumnOption::NotNull | ColumnOption::Comment(_) | ColumnOption::PrimaryKey(_) => {}
            ColumnOption::Default(expr) => {
                let mut expr = expr.clone();
                if matches!(column.data_type, ast::DataType::Decimal(_) | ast::DataType::Numeric(_)) {
                    dialect::keep_digits(&mut expr);
                }
                // It is stored as text, so that text must mean the same.
                if !dialect::parse_expr(&expr.to_string()).is_ok_and(|again| again == expr) {
                    refuse!(
                        "the DEFAULT of {} can't be stored as written; add parentheses or simplify it",
                        column.name
                    );
                }
                default = Some(expr.to_string());
            }
            other => refuse!(
                "{other} on column {} is not supported; a column takes NOT NULL, DEFAULT and PRIMARY KEY",
                column.name
            ),
        }
    }
    Ok(default)
}

/// Each default's value, if evaluated now.
pub(super) fn evaluate_defaults(state: &SessionState, table: &TableDef) -> Result<Vec<Option<ArrayRef>>> {
    let evaluate = |(default, field): (Option<_>, &Arc<Field>)| {
        default
            .map(|default| dialect::evaluate_constant(state, default))
            .transpose()
            .map_err(|error| error.within(format!("the DEFAULT of {}", field.name())))
    };
    crate::table::defaults(state, table)?.into_iter().zip(table.schema.fields()).map(evaluate).collect()
}

fn column_id(table: &TableDef, clause: &str, name: &str) -> Result<ColumnId> {
    table
        .column_named(name)
        .ok_or_else(|| Error::invalid(format!("{clause} names {name}, which is not a column of {}", table.name)))
}

fn plain_column(table: &TableDef, clause: &str, expr: &ast::Expr) -> Result<ColumnId> {
    let ast::Expr::Identifier(name) = expr else { refuse!("{clause} takes column names, not {expr}") };
    column_id(table, clause, &dialect::normalize(name))
}

fn check_hashable(table: &TableDef, columns: &[ColumnId]) -> Result<()> {
    for position in table.positions(columns) {
        stable_hashes(&[new_null_array(table.schema.field(position).data_type(), 1)])?;
    }
    Ok(())
}

fn require_values(table: &mut TableDef, columns: &[ColumnId]) {
    let required = |(column, field): (&ColumnDef, &Arc<Field>)| {
        field.as_ref().clone().with_nullable(field.is_nullable() && !columns.contains(&column.id))
    };
    table.schema = Arc::new(Schema::new(table.columns.iter().zip(table.schema.fields()).map(required).collect_vec()));
}

/// Applies everything but the columns. Returns notices about what was accepted and has no effect.
pub(super) fn apply_clauses(
    state: &SessionState,
    table: &mut TableDef,
    create: &ast::CreateTable,
    clauses: &TableClauses,
) -> Result<Vec<String>> {
    let mut notices = Vec::new();
    match clauses.using.as_deref() {
        None => {}
        Some(engine @ ("mars3" | "mars2" | "mars" | "heap" | "ao_row" | "ao_column")) => {
            notices.push(format!(
                "USING {} has no effect: every Runfold table is stored by column",
                engine.to_uppercase()
            ));
        }
        Some(other) => refuse!("USING {other} is not supported; leave the clause out"),
    }
    notices.extend(
        clauses.has_encodings.then(|| "ENCODING has no effect: Runfold chooses each column's encoding".to_owned()),
    );
    table.distributed_by =
        clauses.distributed_by.iter().map(|name| column_id(table, "DISTRIBUTED BY", name)).try_collect()?;
    check_hashable(table, &table.distributed_by)?;
    table.segments = if table.distributed_by.is_empty() { 1 } else { DEFAULT_SEGMENTS };
    if let Some(partition_by) = &clauses.partition_by {
        table.partitioning = Some(partitioning(state, table, partition_by)?);
        notices.extend(partition_by.has_default.then(|| {
            "there is no DEFAULT PARTITION: rows outside START and END get partitions of their own".to_owned()
        }));
    }
    let sort_column = |key: &ast::OrderByExpr| {
        let descending = key.options.asc == Some(false);
        Ok::<_, Error>(SortColumn {
            column: plain_column(table, "ORDER BY", &key.expr)?,
            descending,
            nulls_first: key.options.nulls_first.unwrap_or(descending),
        })
    };
    table.sort_key = clauses.order_by.iter().map(sort_column).try_collect()?;
    check_hashable(table, &table.sort_key.iter().map(|sort| sort.column).collect_vec())?;
    table.primary_key = primary_key(table, create)?;
    require_values(table, &table.primary_key.clone());
    for (option, value) in &clauses.options {
        match (option.as_str(), value.as_deref().and_then(|value| value.parse().ok())) {
            ("segments", _) if table.distributed_by.is_empty() => refuse!("segments needs DISTRIBUTED BY (columns)"),
            ("segments", Some(segments @ 1..=MAX_SEGMENTS)) => table.segments = segments,
            ("segments", _) => refuse!("segments must be a number from 1 to {MAX_SEGMENTS}"),
            ("retention", _) => set_retention(table, value.as_deref())?,
            ("uniquemode", _) => refuse!(
                "there is no uniquemode; give the table a PRIMARY KEY, and insert with ON CONFLICT DO UPDATE SET a = coalesce(excluded.a, {}.a)",
                table.name
            ),
            (
                "compresstype"
                | "compresslevel"
                | "compress_threshold"
                | "encodechain"
                | "mars3options"
                | "prefer_load_mode"
                | "rowstore_size"
                | "level_size_amplifier",
                _,
            ) => {
                notices.push(format!("the option {option} has no effect"));
            }
            _ => refuse!("{option} is not a table option; they are segments and retention"),
        }
    }
    Ok(notices)
}

fn primary_key(table: &TableDef, create: &ast::CreateTable) -> Result<Vec<ColumnId>> {
    let of_constraint = |constraint: &TableConstraint| match constraint {
        TableConstraint::PrimaryKey(key) if key.characteristics.is_none() => {
            key.columns.iter().map(|key| plain_column(table, "PRIMARY KEY", &key.column.expr)).collect()
        }
        _ => refuse!(
            "{constraint} is not supported: constraints other than NOT NULL and a plain PRIMARY KEY would not be enforced"
        ),
    };
    let mut keys: Vec<Vec<ColumnId>> = create.constraints.iter().map(of_constraint).collect::<Result<_>>()?;
    for (declared, column) in create.columns.iter().zip(&table.columns) {
        keys.extend(
            declared
                .options
                .iter()
                .filter(|option| matches!(option.option, ColumnOption::PrimaryKey(_)))
                .map(|_| vec![column.id]),
        );
    }
    let Ok(key) = keys.into_iter().at_most_one() else { refuse!("a table has one primary key at most") };
    let Some(key) = key else { return Ok(Vec::new()) };
    if !key.iter().all_unique() {
        refuse!("a column appears more than once in the primary key");
    }
    let placing =
        table.distributed_by.iter().copied().chain(table.partitioning.map(|partitioning| partitioning.column));
    let missing = placing.filter(|column| !key.contains(column)).unique().collect_vec();
    if !missing.is_empty() {
        refuse!(
            "the primary key must include the partition and distribution columns, and it lacks {}",
            table.names_of(&missing)
        );
    }
    check_hashable(table, &key).map(|()| key)
}

fn constant(state: &SessionState, expr: &ast::Expr, data_type: &DataType) -> Result<ArrayRef> {
    let value =
        dialect::evaluate_constant(state, cast(dialect::plan_constant(state, expr.clone())?, data_type.clone()))?;
    if value.null_count() > 0 { refuse!("{expr} is NULL") } else { Ok(value) }
}

/// The ordinal of a constant, read as a value of the column.
pub(super) fn column_value(state: &SessionState, table: &TableDef, column: ColumnId, expr: &ast::Expr) -> Result<i64> {
    let schema = table.schema_in(session_zone(state.config_options()));
    let field = schema.field(table.positions(&[column])[0]);
    let given = dialect::evaluate_constant(state, dialect::plan_constant(state, expr.clone())?)?;
    let given = given.data_type();
    if !(given.is_string()
        || if field.data_type().is_integer() { given.is_integer() } else { Stride::ticks_per_day(given).is_some() })
    {
        refuse!("{expr} is not a value of {}, which has type {}", field.name(), field.data_type());
    }
    Ok(ordinals(&constant(state, expr, field.data_type())?)?[0])
}

fn partitioning(state: &SessionState, table: &TableDef, clause: &PartitionBy) -> Result<Partitioning> {
    let column = column_id(table, "PARTITION BY", &clause.column)?;
    let data_type = table.schema.field(table.positions(&[column])[0]).data_type();
    let ticks_per_day = Stride::ticks_per_day(data_type);
    if ticks_per_day.is_none() && !data_type.is_signed_integer() {
        refuse!(
            "a table is partitioned by a timestamp, a date or a signed integer, and {} has type {data_type}",
            clause.column
        );
    }
    let value = |expr: &ast::Expr| column_value(state, table, column, expr);
    let start = clause.start.as_ref().map(value).transpose()?;
    let end = clause
        .end
        .as_ref()
        .map(|(end, inclusive)| value(end).map(|end| end.saturating_add((*inclusive).into())))
        .transpose()?;
    if start.zip(end).is_some_and(|(start, end)| start >= end) {
        refuse!("the partitions' START must be before their END");
    }
    let stride = match ticks_per_day {
        None => Stride::of_ticks(value(&clause.every)?, start.unwrap_or(0)),
        Some(day) => {
            let every = constant(state, &clause.every, &INTERVAL)
                .map_err(|error| error.within("EVERY takes an interval, as in EVERY (INTERVAL '1 day')"))?;
            Stride::of_time(
                every.as_primitive::<IntervalMonthDayNanoType>().value(0),
                start.unwrap_or(DEFAULT_ORIGIN_DAY * day),
                day,
            )
        }
    };
    let Some(stride) = stride else {
        refuse!("EVERY must be greater than 0, and either months or a whole number of the units of {}", clause.column)
    };
    Ok(if clause.has_default {
        Partitioning { column, stride, start: None, end: None }
    } else {
        Partitioning { column, stride, start, end }
    })
}

/// Reads an interval such as `30 days`. Without a value, there is no retention.
pub(super) fn retention(text: Option<&str>) -> Result<Option<Retention>> {
    let Some(text) = text.filter(|text| !["none", "null", "off"].iter().any(|word| text.eq_ignore_ascii_case(word)))
    else {
        return Ok(None);
    };
    // A bare number would be read as months.
    let interval = arrow::compute::kernels::cast_utils::parse_interval_month_day_nano(text)
        .ok()
        .filter(|_| text.contains(char::is_alphabetic));
    match interval {
        Some(IntervalMonthDayNano { months: months @ 0.., days: days @ 0.., nanoseconds: nanoseconds @ 0.. })
            if months > 0 || days > 0 || nanoseconds >= 1_000_000_000 =>
        {
            Ok(Some(Retention {
                text: text.to_owned(),
                months: months.unsigned_abs(),
                seconds: i64::from(days) * 86_400 + (nanoseconds as u64).div_ceil(1_000_000_000) as i64,
            }))
        }
        _ => refuse!("'{text}' is not a retention; use an interval of at least a second, such as '30 days'"),
    }
}

pub(super) fn set_retention(table: &mut TableDef, text: Option<&str>) -> Result<()> {
    table.retention = retention(text)?;
    let by_time = table.partitioning.is_some_and(|by| {
        Stride::ticks_per_day(table.schema.field(table.positions(&[by.column])[0]).data_type()).is_some()
    });
    if table.retention.is_some() && !by_time {
        refuse!(
            "a retention drops whole partitions, so {} needs PARTITION BY RANGE on a timestamp or date",
            table.name
        );
    }
    Ok(())
}

/// The value of `SET (retention = …)`, which is the only option that can change.
pub(super) fn retention_option(options: &Options) -> Result<Option<&str>> {
    match &options[..] {
        [(name, value)] if name == "retention" => Ok(value.as_deref()),
        _ => refuse!("retention is the only option that can be changed"),
    }
}

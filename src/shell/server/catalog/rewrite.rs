//! Turning PostgreSQL's catalog queries into ones that DataFusion plans, and that mean the same here.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use futures::StreamExt;
use runfold::arrow::array::RecordBatch;
use runfold::arrow::datatypes::{Field, Schema};
use runfold::datafusion::physical_plan::SendableRecordBatchStream;
use runfold::datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use runfold::datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, GroupByExpr, Ident, JoinOperator,
    ObjectName, Query, Select, SelectItem, SetExpr, TableFactor, Value, VisitMut, VisitorMut, visit_expressions_mut,
};
use runfold::datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use runfold::datafusion::sql::sqlparser::parser::Parser;

use super::super::settings::{Settings, VERSION};
use super::super::wire::{Failure, Result};
use crate::describe::literal;

/// What ends the name of a column that would otherwise repeat another's.
const REPEAT_MARK: char = '\u{1}';

/// Tables of what Runfold does not have, so that an inner join with one has no rows.
const EMPTY: [&str; 11] = [
    "pg_policy",
    "pg_statistic_ext",
    "pg_publication",
    "pg_inherits",
    "pg_trigger",
    "pg_rewrite",
    "pg_sequence",
    "pg_collation",
    "pg_enum",
    "pg_partitioned_table",
    "pg_depend",
];

/// What a function means here, in terms of its arguments. `$0` is the user, and `$9` the version.
pub fn macro_for(function: &str) -> Option<&'static str> {
    Some(match function {
        "version" => "$9",
        "current_database" | "current_catalog" | "pg_get_userbyid" => "'runfold'",
        "current_schema" => "'public'",
        "current_schemas" => "ARRAY['public']",
        "current_user" | "session_user" | "user" => "$0",
        "current_setting" => "lookup('setting ' || lower($1))",
        "pg_encoding_to_char" => "'UTF8'",
        "pg_is_in_recovery" | "pg_relation_is_publishable" => "false",
        "pg_table_is_visible" | "pg_type_is_visible" | "pg_function_is_visible" | "pg_collation_is_visible" => "true",
        "has_table_privilege" | "has_schema_privilege" | "has_database_privilege" => "true",
        "obj_description"
        | "col_description"
        | "shobj_description"
        | "pg_get_partkeydef"
        | "pg_get_serial_sequence"
        | "pg_advisory_unlock_all" => "CAST(NULL AS TEXT)",
        // datafusion-pg-catalog's leaves capitals bare.
        "quote_ident" => {
            "CASE WHEN $1 ~ '^[a-z_][a-z0-9_]*$' AND $1 !~ '^(all|and|as|case|default|end|from|group|in|limit|not|on|or|order|\
             select|table|to|user|when|where)$' THEN $1 ELSE '\"' || replace($1, '\"', '\"\"') || '\"' END"
        }
        "pg_get_expr" => "$1",
        "format_type" => "lookup('type ' || $1 || ' ' || coalesce($2, -1))",
        "pg_get_viewdef" => "lookup('view ' || $1)",
        "pg_get_indexdef" => "lookup('index ' || $1)",
        "pg_get_constraintdef" => "lookup('constraint ' || $1)",
        "pg_table_size" | "pg_relation_size" | "pg_total_relation_size" => "CAST(lookup('bytes ' || $1) AS BIGINT)",
        "pg_size_pretty" => {
            "CASE WHEN $1 < 10240 THEN $1 || ' bytes' WHEN $1 < 10485760 THEN $1 / 1024 || ' kB' ELSE $1 / 1048576 || ' MB' END"
        }
        "to_regtype" => "CAST(lookup('type named ' || $1) AS INT)",
        "to_regclass" => "CAST(lookup('oid ' || $1) AS INT)",
        "generate_subscripts" => "unnest(range(1, CAST(cardinality($1) AS BIGINT) + 1))",
        "array_upper" => "array_length($1)",
        _ => return None,
    })
}

pub fn last_name(name: &ObjectName) -> String {
    name.0.last().and_then(|part| part.as_ident()).map(|name| name.value.to_lowercase()).unwrap_or_default()
}

fn parser(sql: &str) -> Parser<'static> {
    Parser::new(&PostgreSqlDialect {}).try_with_sql(sql).unwrap_or_else(|_| Parser::new(&PostgreSqlDialect {}))
}

/// Whether a table that the select needs a row of is one of `tables`.
fn needs(select: &Select, tables: &[&str]) -> bool {
    let is_among = |table: &TableFactor| matches!(table, TableFactor::Table { name, .. } if tables.contains(&&last_name(name)[..]));
    select.from.iter().any(|from| {
        let mut inner = from
            .joins
            .iter()
            .filter(|join| matches!(join.join_operator, JoinOperator::Join(_) | JoinOperator::Inner(_)));
        is_among(&from.relation) || inner.any(|join| is_among(&join.relation))
    })
}

fn calls(select: &Select, functions: &[&str]) -> bool {
    select
        .projection
        .iter()
        .any(|item| functions.iter().any(|name| item.to_string().to_lowercase().starts_with(&format!("{name}("))))
}

/// PostgreSQL's name for an unnamed column.
fn name_of(expr: &Expr) -> String {
    match expr {
        Expr::Identifier(name) => name.value.to_lowercase(),
        Expr::CompoundIdentifier(names) => names.last().map(|name| name.value.to_lowercase()).unwrap_or_default(),
        Expr::Function(call) => last_name(&call.name),
        Expr::Cast { expr, .. } | Expr::Nested(expr) => name_of(expr),
        _ => "?column?".into(),
    }
}

struct Rewriter<'a> {
    settings: &'a Settings,
}

impl Rewriter<'_> {
    fn expand(&self, template: &str, arguments: &[Expr]) -> ControlFlow<Failure, Expr> {
        let template = template
            .replace("$9", &literal(&format!("PostgreSQL {VERSION}")))
            .replace("$0", &literal(&self.settings.user));
        let Ok(mut expr) = parser(&template).parse_expr() else {
            return ControlFlow::Break(Failure::new("XX000", format!("{template} does not parse")));
        };
        let _ = visit_expressions_mut(&mut expr, |expr| {
            if let Expr::Value(value) = expr
                && let Value::Placeholder(name) = &value.value
            {
                let argument = name[1..].parse::<usize>().ok().and_then(|number| arguments.get(number - 1));
                *expr = Expr::Nested(Box::new(argument.cloned().unwrap_or(Expr::value(Value::Null))));
            }
            ControlFlow::<()>::Continue(())
        });
        ControlFlow::Continue(expr)
    }
}

impl VisitorMut for Rewriter<'_> {
    type Break = Failure;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Failure> {
        if query.body.as_select().is_some_and(|select| needs(select, &EMPTY) && !calls(select, &["count"])) {
            query.order_by = None;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Failure> {
        let has_wildcard = select
            .projection
            .iter()
            .any(|item| !matches!(item, SelectItem::UnnamedExpr(_) | SelectItem::ExprWithAlias { .. }));
        let (is_empty, mut names) =
            (needs(select, &EMPTY) && !calls(select, &["count"]) && !has_wildcard, HashSet::new());
        for item in &mut select.projection {
            let (expr, mut name) = match item {
                SelectItem::UnnamedExpr(expr) => (expr.clone(), name_of(expr)),
                SelectItem::ExprWithAlias { expr, alias } if alias.quote_style.is_some() => {
                    (expr.clone(), alias.value.clone())
                }
                SelectItem::ExprWithAlias { expr, alias } => (expr.clone(), alias.value.to_lowercase()),
                _ => continue,
            };
            let is_column = matches!(item, SelectItem::UnnamedExpr(Expr::Identifier(_) | Expr::CompoundIdentifier(_)))
                && name != "current_schema";
            while !names.insert(name.clone()) {
                name.push(REPEAT_MARK);
            }
            if is_empty || !is_column || name.ends_with(REPEAT_MARK) {
                let expr = if is_empty { Expr::value(Value::Null) } else { expr };
                *item = SelectItem::ExprWithAlias { expr, alias: Ident::with_quote('"', name) };
            }
        }
        if is_empty {
            (select.from, select.selection, select.having) =
                (Vec::new(), Some(Expr::value(Value::Boolean(false))), None);
            select.group_by = GroupByExpr::Expressions(Vec::new(), Vec::new());
        }
        ControlFlow::Continue(())
    }

    /// Replaces whole idioms, before their parts are looked at.
    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Failure> {
        let reads = |query: &Query, tables: &[&str]| {
            query.body.as_select().is_some_and(|it| needs(it, tables) && !calls(it, &["count"]))
        };
        *expr = match expr {
            Expr::Subquery(query) if reads(query, &EMPTY) => Expr::value(Value::Null),
            Expr::Subquery(query) if reads(query, &["pg_attrdef"]) && query.to_string().contains("attnum") => {
                Expr::Identifier(Ident::new("attdefault"))
            }
            Expr::Subquery(query) if query.to_string().contains("typcollation FROM") => self.expand("0", &[])?,
            Expr::InSubquery { expr, subquery, negated: false } if subquery.to_string().contains("'search_path'") => {
                self.expand("$1 = 'public'", std::slice::from_ref(expr))?
            }
            Expr::InSubquery { subquery, negated: false, .. }
                if subquery.to_string().contains("pg_partition_ancestors") =>
            {
                self.expand("false", &[])?
            }
            // Nothing has privileges or storage options of its own.
            Expr::Function(call)
                if last_name(&call.name).starts_with("array_")
                    && ["acl", "reloptions"].iter().any(|it| call.args.to_string().contains(it)) =>
            {
                Expr::value(Value::Null)
            }
            _ => return ControlFlow::Continue(()),
        };
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Failure> {
        match expr {
            Expr::Collate { expr: inner, .. } => *expr = *inner.clone(),
            Expr::Identifier(name)
                if name.quote_style.is_none() && name.value.eq_ignore_ascii_case("current_schema") =>
            {
                *expr = self.expand("'public'", &[])?
            }
            Expr::BinaryOp { op: op @ BinaryOperator::PGCustomBinaryOperator(_), .. } => {
                *op = match op.to_string().trim_start_matches("OPERATOR(pg_catalog.").trim_end_matches(')') {
                    "~" => BinaryOperator::PGRegexMatch,
                    "!~" => BinaryOperator::PGRegexNotMatch,
                    "=" => BinaryOperator::Eq,
                    _ => op.clone(),
                }
            }
            // DataFusion escapes only with a backslash.
            Expr::Like { pattern, escape_char, .. } if escape_char.is_some() => {
                let escape = escape_char.take().map(|escape| Expr::value(Value::from(escape)));
                **pattern = self.expand(
                    "replace($1, $2, '\\')",
                    &[*pattern.clone()].into_iter().chain(escape).collect::<Vec<_>>(),
                )?;
            }
            Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. } => {
                if let Expr::Array(array) = &**right {
                    *expr = Expr::InList { expr: left.clone(), list: array.elem.clone(), negated: false };
                }
            }
            Expr::Cast { expr: inner, data_type, .. } => {
                let is_name = matches!(&**inner, Expr::Value(value) if value.to_string().trim_matches('\'').parse::<u32>().is_err());
                let template = match data_type.to_string().to_lowercase().trim_start_matches("pg_catalog.") {
                    "regclass" if is_name => "CAST(coalesce(lookup('oid ' || $1), '0') AS INT)",
                    "regclass" if !matches!(**inner, Expr::Value(_)) => "lookup('name ' || $1)",
                    "regtype" if is_name => "CAST(lookup('type named ' || $1) AS INT)",
                    "regtype" => "lookup('type ' || $1 || ' -1')",
                    "oid" | "regclass" | "int2" | "int4" => "CAST($1 AS INT)",
                    "text" | "name" | "\"char\"" | "regproc" | "regnamespace" => "CAST($1 AS TEXT)",
                    _ => return ControlFlow::Continue(()),
                };
                *expr = self.expand(template, std::slice::from_ref(inner))?;
            }
            Expr::Function(call) => {
                call.name = Ident::new(last_name(&call.name)).into();
                let argument = |argument: &FunctionArg| match argument {
                    FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr.clone()),
                    _ => None,
                };
                let arguments = if let FunctionArguments::List(list) = &call.args { &list.args[..] } else { &[] };
                if let Some(template) = macro_for(&last_name(&call.name)) {
                    *expr = self.expand(template, &arguments.iter().filter_map(argument).collect::<Vec<_>>())?;
                }
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

pub fn apply(query: &mut Query, settings: &Settings) -> Result {
    if !matches!(*query.body, SetExpr::Select(_) | SetExpr::SetOperation { .. } | SetExpr::Query(_)) {
        return Err(Failure::new("42501", "the catalog can only be read"));
    }
    query.visit(&mut Rewriter { settings }).break_value().map_or(Ok(()), Err)
}

/// Gives repeated columns their names back.
pub fn with_plain_names(batches: SendableRecordBatchStream) -> SendableRecordBatchStream {
    let field =
        |field: &Arc<Field>| Field::new(field.name().trim_end_matches(REPEAT_MARK), field.data_type().clone(), true);
    let schema = Arc::new(Schema::new(batches.schema().fields().iter().map(field).collect::<Vec<_>>()));
    let renamed = Arc::clone(&schema);
    let rename = move |batch: runfold::datafusion::error::Result<RecordBatch>| {
        Ok(RecordBatch::try_new(Arc::clone(&renamed), batch?.columns().to_vec())?)
    };
    Box::pin(RecordBatchStreamAdapter::new(schema, batches.map(rename)))
}

//! PostgreSQL's names for unnamed columns: `count`, `sum`, `?column?`.

use std::collections::HashSet;

use datafusion::common::DFSchema;
use datafusion::sql::sqlparser::ast::{Expr, Query, SelectItem, SetExpr};

use super::normalize;
use crate::error::{Result, refuse};

/// The name that PostgreSQL would give an expression.
pub fn postgres_name(expr: &Expr) -> String {
    fn own_name(expr: &Expr) -> Option<String> {
        match expr {
            Expr::Identifier(name) => Some(normalize(name)),
            Expr::CompoundIdentifier(parts) => parts.last().map(normalize),
            Expr::Function(call) => call.name.0.last()?.as_ident().map(normalize),
            Expr::Nested(inner) | Expr::Cast { expr: inner, .. } => own_name(inner),
            Expr::Case { .. } => Some("case".into()),
            Expr::Extract { .. } => Some("extract".into()),
            Expr::Floor { .. } => Some("floor".into()),
            Expr::Ceil { .. } => Some("ceil".into()),
            Expr::Substring { shorthand, .. } => Some(if *shorthand { "substr" } else { "substring" }.into()),
            Expr::Trim { .. } => Some("btrim".into()),
            Expr::AtTimeZone { .. } => Some("timezone".into()),
            _ => None,
        }
    }
    own_name(expr).unwrap_or_else(|| "?column?".into())
}

/// `name`, or the first of `name_1`, `name_2`, … that is not taken. It is then taken.
pub fn claim(name: &str, taken: &mut HashSet<String>) -> String {
    let mut candidates = std::iter::once(name.to_owned()).chain((1..).map(|number| format!("{name}_{number}")));
    candidates.find(|candidate| taken.insert(candidate.clone())).unwrap_or_default()
}

/// Names for the unnamed items of a select list, before its first wildcard and after its last.
#[derive(Default)]
pub struct Hints {
    leading: Vec<Option<String>>,
    trailing: Vec<Option<String>>,
}

impl Hints {
    pub fn of(query: &Query) -> Self {
        let mut body = &*query.body;
        let items = loop {
            body = match body {
                SetExpr::Select(select) if query.pipe_operators.is_empty() => break &select.projection,
                SetExpr::Query(inner) => &inner.body,
                SetExpr::SetOperation { left, .. } => left,
                _ => return Self::default(),
            };
        };
        let hint = |item: &SelectItem| match item {
            SelectItem::UnnamedExpr(expr) => Some(Some(postgres_name(expr))),
            SelectItem::ExprWithAlias { .. } => Some(None),
            _ => None,
        };
        Self { leading: items.iter().map_while(hint).collect(), trailing: items.iter().rev().map_while(hint).collect() }
    }

    /// A distinct name for each column of the planned query.
    pub fn resolve(&self, planned: &DFSchema, given: &[String]) -> Result<Vec<String>> {
        let count = planned.fields().len();
        if given.len() > count {
            refuse!("{} column names are given, but the query has {count} columns", given.len());
        }
        let hint = |at: usize| {
            self.leading.get(at).or(self.trailing.get(count - 1 - at))?.as_ref().filter(|_| at >= given.len())
        };
        let chosen = |at: usize| given.get(at).unwrap_or(planned.field(at).name());
        let mut taken = HashSet::new();
        if let Some(repeated) =
            (0..count).filter(|&at| hint(at).is_none()).map(chosen).find(|name| !taken.insert(name.to_string()))
        {
            refuse!("column {repeated} appears more than once; rename one with AS");
        }
        Ok((0..count).map(|at| hint(at).map_or_else(|| chosen(at).clone(), |name| claim(name, &mut taken))).collect())
    }
}

//! Deciding whether a view's states give exactly a query's answer, and how.

use std::ops::Range;

use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::expr::{AggregateFunction, Exists};
use datafusion::logical_expr::utils::{conjunction, split_conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, ExprSchemable, GroupingSet, cast, lit};

use super::bucket::{same_times, with_column_replaced};
use super::{Bounds, Bucket, Star, Step, reads_fact, shown};
use crate::arrays::{has_floats, map_leaf_types};
use crate::error::Result;
use crate::functions::UTC;
use crate::functions::aggregate::{StateKind, state_kind};

/// What a view keeps, as normalized expressions over its table's columns.
#[derive(Clone)]
pub struct Stored {
    /// The table's columns that it reads, in its zone.
    pub input: SchemaRef,
    pub zone: String,
    /// Conjuncts.
    pub filters: Vec<Expr>,
    pub keys: Vec<Expr>,
    pub key_types: Vec<DataType>,
    /// For each key, if it cuts a column into ranges.
    pub buckets: Vec<Option<Bucket>>,
    /// In the order of the runs' states. The first is the row count.
    pub aggregates: Vec<Call>,
}

/// An aggregate call apart from its `FILTER`, and from the `CASE` that shields its arguments from the rows that fail that.
#[derive(Clone)]
pub struct Call {
    pub plain: AggregateFunction,
    /// Conjuncts.
    pub filters: Vec<Expr>,
}

/// A query as an aggregation of a view's states. Its expressions read [`key_column`]s and dimensions.
#[derive(Clone)]
pub struct Rollup {
    pub steps: Vec<Step>,
    pub keys: Vec<Expr>,
    pub sets: Option<GroupingSet>,
    pub aggregates: Vec<Derived>,
    /// The types of the view's keys, in the query's zone.
    pub key_types: Vec<DataType>,
    /// The key whose buckets these bounds on its column may cut through.
    pub cut: Option<(usize, Bounds)>,
    /// A key whose buckets nest in the query's only from this value on, since a zone's offsets were odd before.
    /// Rows that come from the table must then have their own time in that key.
    pub nests_from: Option<(usize, i64)>,
}

#[derive(Clone)]
pub enum Derived {
    /// `call` takes the states of a stored aggregate, or some of their columns, from the groups that pass `filter`.
    Merge { stored: usize, columns: Option<Range<usize>>, call: Expr, filter: Option<Expr> },
    /// An aggregate of keys, to which it is all one how many rows have each.
    OfKeys(Expr),
}

/// Why a view can't answer a query. It is put into words only if someone asks.
pub enum Mismatch<'a> {
    Filter(&'a Expr),
    NotOfKeys(&'a Expr),
    Aggregate(&'a Expr),
}

impl std::fmt::Display for Mismatch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Filter(filter) => {
                write!(f, "it keeps only the rows where {}, and the query has no such filter", shown(filter))
            }
            Self::NotOfKeys(expr) => write!(f, "{} can't be worked out exactly from its keys", shown(expr)),
            Self::Aggregate(call) => write!(f, "it has no state that gives {}", shown(call)),
        }
    }
}

pub fn key_column(key: usize) -> Expr {
    Column::new_unqualified(format!("key{key}")).into()
}

/// Whether a row that comes twice counts as one.
pub fn ignores_repeats(call: &AggregateFunction) -> bool {
    state_kind(call).is_some_and(|kind| kind.ignores_repeats())
}

impl Call {
    pub fn of(call: &AggregateFunction) -> Self {
        let mut plain = call.clone();
        let mut filters = plain.params.filter.take().map_or_else(Vec::new, |filter| split_conjunction_owned(*filter));
        // To a function that skips NULLs, any such CASE is a filter.
        let skips_nulls =
            plain.params.args.len() == 1 && plain.params.order_by.is_empty() && state_kind(call).is_some();
        for argument in &mut plain.params.args {
            if let Expr::Case(case) = &*argument
                && let ([(when, then)], None, None) = (&case.when_then_expr[..], &case.expr, &case.else_expr)
                && (skips_nulls || split_conjunction(when).into_iter().all(|test| filters.contains(test)))
            {
                filters.extend(
                    split_conjunction(when)
                        .into_iter()
                        .filter(|test| !filters.contains(test))
                        .cloned()
                        .collect::<Vec<_>>(),
                );
                *argument = Expr::clone(then);
            }
        }
        Self { plain, filters }
    }

    fn inputs(&self) -> impl Iterator<Item = &Expr> {
        self.plain.params.args.iter().chain(self.plain.params.order_by.iter().map(|sort| &sort.expr))
    }

    /// Whether this call's state is `asked`'s, filters aside, and if only some of its columns are, which.
    fn holds_state_of(&self, asked: &AggregateFunction) -> Option<Option<Range<usize>>> {
        let (kept, wanted) = (&self.plain.params.args, &asked.params.args);
        if self.plain == *asked {
            return Some(None);
        }
        match (state_kind(asked)?, state_kind(&self.plain)?) {
            (StateKind::Count, StateKind::Total) => {
                let is_widened =
                    matches!((&kept[0], &wanted[..]), (Expr::Cast(cast), [counted]) if *cast.expr == *counted);
                (wanted == kept || is_widened).then_some(Some(1..2))
            }
            (kind, has) if kind == has => {
                let shared = kind.shared_arguments()?;
                (wanted.get(..shared)? == kept.get(..shared)? && !wanted[shared..].iter().any(reads_fact))
                    .then_some(None)
            }
            _ => None,
        }
    }
}

impl Stored {
    /// The same, with the table's columns called as in `input`.
    pub fn renamed(&self, input: SchemaRef) -> Result<Self> {
        let name = |old: &str| self.input.index_of(old).map(|at| input.field(at).name().clone());
        let rename = |expr: Expr| match expr {
            Expr::Column(column) => Ok(Transformed::yes(Column::new_unqualified(name(&column.name)?).into())),
            other => Ok(Transformed::no(other)),
        };
        let each = |exprs: &[Expr]| {
            exprs.iter().map(|expr| Ok(expr.clone().transform_up(rename)?.data)).collect::<Result<Vec<_>>>()
        };
        let call = |call: &Call| match each(&[Expr::AggregateFunction(call.plain.clone())])?.remove(0) {
            Expr::AggregateFunction(plain) => Ok(Call { plain, filters: each(&call.filters)? }),
            other => Err(crate::Error::internal(format!("{other} is not an aggregate"))),
        };
        let (keys, aggregates) = (each(&self.keys)?, self.aggregates.iter().map(call).collect::<Result<_>>()?);
        let buckets = keys.iter().map(|key| Bucket::of(key, &input)).collect();
        Ok(Self { filters: each(&self.filters)?, aggregates, keys, buckets, input, ..self.clone() })
    }

    /// `query` is normalized, and reads a table with the columns `fact`, in `zone`.
    pub fn roll_up<'a>(&'a self, query: &'a Star, fact: &Schema, zone: &str) -> Result<Rollup, Mismatch<'a>> {
        let rollup =
            self.roll_up_with(query, Matcher { stored: self, fact, zone, nests_from: None, loose_key: None })?;
        match rollup.nests_from {
            None => Ok(rollup),
            Some((key, _)) if rollup.cut.as_ref().is_some_and(|(cut, _)| *cut != key) => {
                Err(Mismatch::NotOfKeys(&self.keys[key]))
            }
            Some((key, _)) => {
                self.roll_up_with(query, Matcher { stored: self, fact, zone, nests_from: None, loose_key: Some(key) })
            }
        }
    }

    fn roll_up_with<'a>(&'a self, query: &'a Star, mut matcher: Matcher) -> Result<Rollup, Mismatch<'a>> {
        let asks =
            |filter: &Expr| query.steps.iter().any(|step| matches!(step, Step::Filter(asked) if asked == filter));
        if let Some(filter) = self.filters.iter().find(|filter| !asks(filter) || !matcher.means_the_same(filter)) {
            return Err(Mismatch::Filter(filter));
        }
        let keys = query
            .keys
            .iter()
            .map(|key| {
                if query.sets.is_none() { matcher.as_key(key) } else { matcher.of_keys(key) }
                    .ok_or(Mismatch::NotOfKeys(key))
            })
            .collect::<Result<_, _>>()?;
        let (mut steps, mut cut) = (Vec::new(), None);
        for step in &query.steps {
            match step {
                Step::Filter(filter) if self.filters.contains(filter) => {}
                Step::Filter(filter) => match matcher.of_keys(filter) {
                    Some(filter) => steps.push(Step::Filter(filter)),
                    None => matcher.add_bounds(filter, &mut cut).ok_or(Mismatch::NotOfKeys(filter))?,
                },
                Step::Join { dimension, kind, on } => {
                    let on = on.as_ref().map(|on| matcher.of_keys(on).ok_or(Mismatch::NotOfKeys(on))).transpose()?;
                    steps.push(Step::Join { dimension: dimension.clone(), kind: *kind, on });
                }
            }
        }
        let aggregates = query
            .aggregates
            .iter()
            .map(|call| matcher.derive(call).ok_or(Mismatch::Aggregate(call)))
            .collect::<Result<_, _>>()?;
        let key_types = (0..self.keys.len()).map(|key| matcher.key_type(key)).collect();
        Ok(Rollup { steps, keys, sets: query.sets.clone(), aggregates, key_types, cut, nests_from: matcher.nests_from })
    }
}

struct Matcher<'a> {
    stored: &'a Stored,
    fact: &'a Schema,
    zone: &'a str,
    nests_from: Option<(usize, i64)>,
    /// A key that may hold any time of its bucket, and not just the start.
    loose_key: Option<usize>,
}

impl Matcher<'_> {
    fn key_type(&self, key: usize) -> DataType {
        map_leaf_types(&self.stored.key_types[key], &|leaf| match leaf {
            DataType::Timestamp(unit, Some(_)) if self.zone != self.stored.zone => {
                DataType::Timestamp(*unit, Some(self.zone.into()))
            }
            other => other.clone(),
        })
    }

    /// Whether an expression means in the query's zone what it does in the view's.
    fn means_the_same(&self, expr: &Expr) -> bool {
        if self.zone == self.stored.zone || matches!(expr, Expr::Column(_)) {
            return true;
        }
        let Ok(schema) = DFSchema::try_from(self.fact.clone()) else { return false };
        let has_zone = |data_type: DataType| {
            map_leaf_types(&data_type, &|leaf| {
                if matches!(leaf, DataType::Timestamp(_, Some(_))) { DataType::Null } else { leaf.clone() }
            }) != data_type
        };
        // A function may read the zone, as those that parse or make times do.
        let reads_zone = |expr: &Expr, result: &DataType| matches!(expr, Expr::ScalarFunction(call) if result.is_temporal() || call.name().starts_with("to_") || call.func.inner().with_updated_config(&Default::default()).is_some());
        let may_differ =
            |expr: &Expr| Ok(expr.get_type(&schema).map_or(true, |of| reads_zone(expr, &of) || has_zone(of)));
        !expr.exists(may_differ).unwrap_or(true)
    }

    fn position_among_keys(&self, expr: &Expr) -> Option<usize> {
        self.stored
            .keys
            .iter()
            .position(|key| key == expr)
            .filter(|key| Some(*key) != self.loose_key && self.means_the_same(expr))
    }

    /// A float key stands for both zeros and for every NaN. A plain GROUP BY can't tell those apart, but other expressions can.
    fn as_key(&mut self, expr: &Expr) -> Option<Expr> {
        self.position_among_keys(expr).map(key_column).or_else(|| self.of_keys(expr))
    }

    /// The expression over the view's keys, if it has one value in each group.
    fn of_keys(&mut self, expr: &Expr) -> Option<Expr> {
        let mut is_possible = true;
        let replace = |expr: Expr| {
            let is_correlated = match &expr {
                Expr::ScalarSubquery(query) | Expr::Exists(Exists { subquery: query, .. }) => {
                    !query.outer_ref_columns.is_empty()
                }
                Expr::InSubquery(test) => !test.subquery.outer_ref_columns.is_empty(),
                Expr::SetComparison(test) => !test.subquery.outer_ref_columns.is_empty(),
                _ => false,
            };
            let key = self.position_among_keys(&expr).filter(|key| !has_floats(&self.stored.key_types[*key]));
            if let Some(replacement) = key.map(key_column).or_else(|| self.of_bucket(&expr)) {
                return Ok(Transformed::new(replacement, true, TreeNodeRecursion::Jump));
            }
            is_possible = !is_correlated
                && !expr.is_volatile_node()
                && !matches!(expr, Expr::Column(Column { relation: None, .. }));
            Ok(Transformed::new(
                expr,
                false,
                if is_possible { TreeNodeRecursion::Continue } else { TreeNodeRecursion::Stop },
            ))
        };
        let rewritten = expr.clone().transform_down(replace).ok()?.data;
        is_possible.then_some(rewritten)
    }

    /// The keys that bucket a column, other than by being it.
    fn coarse_keys(&self) -> impl Iterator<Item = (usize, &Bucket)> + use<'_> {
        let buckets = self.stored.buckets.iter().enumerate().filter_map(|(key, bucket)| Some((key, bucket.as_ref()?)));
        buckets.filter(|(key, bucket)| bucket.is_exact && self.stored.keys[*key].try_as_col().is_none())
    }

    /// An expression that is constant within each bucket of some key, as an expression of that key.
    fn of_bucket(&mut self, expr: &Expr) -> Option<Expr> {
        if let Expr::IsNull(time) | Expr::IsNotNull(time) = expr {
            let column = time.try_as_col().filter(|column| column.relation.is_none())?;
            return with_column_replaced(
                expr,
                &key_column(self.coarse_keys().find(|(_, bucket)| bucket.column == column.name)?.0),
            );
        }
        if !matches!(expr, Expr::ScalarFunction(_) | Expr::Cast(_)) || self.coarse_keys().next().is_none() {
            return None;
        }
        let own = Bucket::of(expr, self.fact).filter(|bucket| bucket.is_exact);
        let wanted = own.clone().or_else(|| Bucket::deciding(expr, self.fact))?;
        let column_type = self.fact.field_with_name(&wanted.column).ok()?.data_type();
        let fitting = |(key, bucket): (usize, &Bucket)| {
            let (from, key_type) = (bucket.nests_in(&wanted, column_type)?, self.key_type(key));
            let is_same = Some(key) != self.loose_key
                && own.as_ref() == Some(bucket)
                && expr.get_type(&DFSchema::try_from(self.fact.clone()).ok()?).ok()? == key_type;
            let start = match (&key_type, column_type) {
                _ if is_same => return Some((from, key, key_column(key))),
                _ if key_type == *column_type => key_column(key),
                _ if bucket.clock.is_some() || from > i64::MIN => return None,
                (DataType::Date32, DataType::Timestamp(unit, Some(_))) => {
                    cast(cast(key_column(key), DataType::Timestamp(*unit, Some(UTC.into()))), column_type.clone())
                }
                _ => cast(key_column(key), column_type.clone()),
            };
            Some((from, key, with_column_replaced(expr, &start)?))
        };
        let (from, key, replacement) = self.coarse_keys().filter_map(fitting).min_by_key(|(from, ..)| *from)?;
        if from > i64::MIN {
            let (_, known) = self.nests_from.or(Some((key, from))).filter(|(other, _)| *other == key)?;
            self.nests_from = Some((key, from.max(known)));
        }
        Some(replacement)
    }

    fn add_bounds(&self, filter: &Expr, cut: &mut Option<(usize, Bounds)>) -> Option<()> {
        let (compared, bounds) = Bounds::of(filter)?;
        let (column, ..) = same_times(compared, self.fact)?;
        let (key, _) = self
            .coarse_keys()
            .filter(|(key, bucket)| bucket.column == *column && self.stored.can_cut(*key))
            .min_by_key(|(_, bucket)| bucket.longest())?;
        let (known, all) = cut.get_or_insert_with(|| (key, Bounds::default()));
        (*known == key).then(|| all.add(bounds))
    }

    fn derive(&mut self, expr: &Expr) -> Option<Derived> {
        let Expr::AggregateFunction(function) = expr else { return None };
        let (asked, view) = (Call::of(function), self.stored);
        for (stored, kept) in view.aggregates.iter().enumerate() {
            if let Some(columns) = kept.holds_state_of(&asked.plain)
                && kept.filters.iter().all(|filter| asked.filters.contains(filter))
                && asked.inputs().chain(&kept.filters).all(|input| self.means_the_same(input))
                && let Some(filters) =
                    self.each_of_keys(asked.filters.iter().filter(|filter| !kept.filters.contains(filter)))
            {
                return Some(Derived::Merge {
                    stored,
                    columns,
                    call: Expr::AggregateFunction(asked.plain),
                    filter: conjunction(filters),
                });
            }
        }
        if let (Some(StateKind::Count), [counted]) = (state_kind(function), &asked.plain.params.args[..]) {
            let has_value =
                self.of_keys(&counted.clone().is_not_null()).or_else(|| Some(self.as_key(counted)?.is_not_null()))?;
            let filter = conjunction(self.each_of_keys(asked.filters.iter())?.into_iter().chain([has_value]));
            return Some(Derived::Merge {
                stored: 0,
                columns: None,
                call: function.func.call(vec![lit(1i64)]),
                filter,
            });
        }
        ignores_repeats(function).then(|| self.of_keys(expr)).flatten().map(Derived::OfKeys)
    }

    fn each_of_keys<'e>(&mut self, exprs: impl Iterator<Item = &'e Expr>) -> Option<Vec<Expr>> {
        exprs.map(|expr| self.of_keys(expr)).collect()
    }
}

impl Stored {
    /// Whether a key's values can be compared with its column's, so that a range of one is a range of the other.
    pub fn can_cut(&self, key: usize) -> bool {
        self.buckets[key].as_ref().is_some_and(|bucket| {
            let is_same_type =
                self.input.field_with_name(&bucket.column).is_ok_and(|field| *field.data_type() == self.key_types[key]);
            bucket.is_exact && (bucket.clock.is_none() || (is_same_type && bucket.zone().is_some()))
        })
    }
}

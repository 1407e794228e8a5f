//! Answering an aggregate query on a table from the cheapest view that gives exactly the same answer.
//!
//! The rule sees the analyzed plan, before any optimization has reshaped its aggregates. The scan that
//! it leaves works out, in each statement's own snapshot, which groups the view can give, and takes
//! the others from the table. So a plan that is kept and run later stays right.

mod candidates;

use datafusion::common::extensions_options;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::config::{ConfigExtension, ConfigOptions};
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::AnalyzerRule;

use self::candidates::Search;
use crate::error::Result;
use crate::rollup::{grouping_of, replace_nodes};

extensions_options! {
    /// The `runfold.*` settings.
    pub struct Settings {
        /// Whether queries on tables are answered from continuous views.
        pub rewrite: bool, default = true
    }
}

impl ConfigExtension for Settings {
    const PREFIX: &'static str = "runfold";
}

pub fn is_enabled(options: &ConfigOptions) -> bool {
    options.extensions.get::<Settings>().is_none_or(|settings| settings.rewrite)
}

#[derive(Debug)]
pub struct AnswerFromViews;

impl AnalyzerRule for AnswerFromViews {
    fn name(&self) -> &str {
        "answer_from_views"
    }

    fn analyze(&self, plan: LogicalPlan, options: &ConfigOptions) -> datafusion::error::Result<LogicalPlan> {
        if !is_enabled(options) {
            return Ok(plan);
        }
        Ok(replace_nodes(plan, |node| {
            grouping_of(node).map_or(Ok(None), |grouping| Search::new(&grouping, options, None).run())
        })?)
    }
}

/// For each grouping of an analyzed plan, a line for each view of its tables that says why it was or was not used.
pub fn explain(plan: &LogicalPlan, options: &ConfigOptions) -> Result<Vec<String>> {
    if !is_enabled(options) {
        return Ok(vec!["runfold.rewrite is off".into()]);
    }
    let mut lines = Vec::new();
    plan.apply_with_subqueries(|node| {
        if let Some(grouping) = grouping_of(node) {
            Search::new(&grouping, options, Some(&mut lines)).run()?;
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(lines)
}

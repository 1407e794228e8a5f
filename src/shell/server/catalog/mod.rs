//! `pg_catalog` and PostgreSQL's `information_schema`, for the tools that look inside a server.
//!
//! A query on them runs in a DataFusion context of its own, so that nothing here touches a user's
//! query. datafusion-pg-catalog has the tables that never change, and the columns of all.

mod rewrite;
mod tables;

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion_pg_catalog::pg_catalog::context::EmptyContextProvider;
use datafusion_pg_catalog::pg_catalog::{
    PG_CATALOG_TABLES, PgCatalogSchemaProvider, PgCatalogStaticTables, quote_ident_udf,
};
use runfold::Session;
use runfold::arrow::array::{AsArray, StringArray};
use runfold::arrow::datatypes::{DataType, Schema};
use runfold::datafusion::catalog::{
    CatalogProviderList, MemTable, MemoryCatalogProviderList, MemorySchemaProvider, SchemaProvider,
};
use runfold::datafusion::common::TableReference;
use runfold::datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};
use runfold::datafusion::physical_plan::SendableRecordBatchStream;
use runfold::datafusion::prelude::{SessionConfig, SessionContext};
use runfold::datafusion::sql::parser::Statement as Planned;
use runfold::datafusion::sql::sqlparser::ast::{Expr, Query, Statement, TableFactor, Visit, Visitor};
use runfold::datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use runfold::datafusion::sql::sqlparser::parser::Parser;

use self::rewrite::{last_name, macro_for};
use self::tables::{Contents, INFORMATION_TABLES};
use super::settings::Settings;
use super::wire::Result;

/// Tools' queries are far shorter. The bound keeps their trees shallow enough to walk.
const MAX_QUERY_BYTES: usize = 1 << 17;

/// A query that reads the catalog or calls its functions, and reads nothing else.
pub struct CatalogQuery {
    query: Box<Query>,
    /// The tables that it names: those of `pg_catalog` bare, and the others with their schema.
    tables: Vec<String>,
}

#[derive(Default)]
struct Uses {
    tables: Vec<String>,
    own_names: Vec<String>,
    has_function: bool,
}

impl Visitor for Uses {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        self.own_names
            .extend(query.with.iter().flat_map(|with| &with.cte_tables).map(|cte| cte.alias.name.value.to_lowercase()));
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<()> {
        let TableFactor::Table { name, args: None, .. } = table else { return ControlFlow::Continue(()) };
        let name = name.to_string().to_lowercase().replace('"', "");
        let name = name.strip_prefix("pg_catalog.").unwrap_or(&name);
        if PG_CATALOG_TABLES.contains(&name) || INFORMATION_TABLES.iter().any(|(own, _)| *own == name) {
            self.tables.push(name.to_owned());
        } else if !self.own_names.iter().any(|own| own == name) {
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        self.has_function |= match expr {
            Expr::Function(call) => macro_for(&last_name(&call.name)).is_some(),
            Expr::Identifier(name) => name.quote_style.is_none() && name.value.eq_ignore_ascii_case("current_schema"),
            _ => false,
        };
        ControlFlow::Continue(())
    }
}

impl CatalogQuery {
    pub fn parse(sql: &str) -> Option<Self> {
        let text = (sql.len() <= MAX_QUERY_BYTES).then(|| sql.to_lowercase())?;
        ["pg_", "information_schema", "version", "current_", "user", "_type", "_reg", "quote_"]
            .iter()
            .find(|sign| text.contains(*sign))?;
        // Only the library's parser bounds how deep a statement is.
        runfold::check_limits(sql).ok()?;
        let (mut statements, mut uses) = (Parser::parse_sql(&PostgreSqlDialect {}, sql).ok()?, Uses::default());
        let Statement::Query(query) = statements.pop()? else { return None };
        query.visit(&mut uses).continue_value()?;
        (uses.has_function || !uses.tables.is_empty()).then_some(Self { query, tables: uses.tables })
    }
}

pub struct Catalog {
    stock: PgCatalogSchemaProvider<Arc<dyn CatalogProviderList>, EmptyContextProvider>,
    fixed: Arc<PgCatalogStaticTables>,
}

/// `lookup(key)`, which stands for the functions that turn an OID or a name into text.
fn lookup(texts: HashMap<String, String>) -> ScalarUDF {
    let find = move |arguments: &[ColumnarValue]| {
        let keys = ColumnarValue::values_to_arrays(arguments)?;
        let found: StringArray = keys[0].as_string::<i32>().iter().map(|key| texts.get(key?)).collect();
        Ok(ColumnarValue::Array(Arc::new(found)))
    };
    create_udf("lookup", vec![DataType::Utf8], DataType::Utf8, Volatility::Immutable, Arc::new(find))
}

impl Catalog {
    pub fn new() -> crate::Result<Self> {
        let (fixed, nothing) =
            (Arc::new(PgCatalogStaticTables::try_new()?), Arc::new(MemoryCatalogProviderList::new()));
        Ok(Self {
            stock: PgCatalogSchemaProvider::try_new(nothing as _, Arc::clone(&fixed), EmptyContextProvider)?,
            fixed,
        })
    }

    pub async fn answer(
        &self,
        query: CatalogQuery,
        session: &Session,
        settings: &Settings,
    ) -> Result<SendableRecordBatchStream> {
        let CatalogQuery { mut query, tables } = query;
        let contents = Contents::of(session, settings).await?;
        let config =
            SessionConfig::new().with_default_catalog_and_schema("runfold", "pg_catalog").with_target_partitions(1);
        let context = SessionContext::new_with_config(config);
        for catalog in context.catalog("runfold").iter() {
            catalog.register_schema("information_schema", Arc::new(MemorySchemaProvider::new()))?;
        }
        for name in itertools::Itertools::unique(tables.iter()) {
            let stock = self.stock.table(name).await?;
            let columns = stock.as_ref().map_or(Arc::new(Schema::empty()), |stock| stock.schema());
            let table = match contents.table(name, &columns)? {
                Some(rows) => Some(Arc::new(MemTable::try_new(rows.schema(), vec![vec![rows]])?) as _),
                None => stock,
            };
            table.map(|table| context.register_table(TableReference::parse_str(name), table)).transpose()?;
        }
        context.register_udf(quote_ident_udf::create_parse_ident_udf());
        context.register_udf(lookup(contents.texts(&self.fixed)));
        rewrite::apply(&mut query, settings)?;
        let plan = context.state().statement_to_plan(Planned::Statement(Box::new(Statement::Query(query)))).await?;
        // The frame is made from the plan directly, so that no statement hidden in a query can act.
        runfold::datafusion::prelude::SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .verify_plan(&plan)?;
        let batches = runfold::datafusion::dataframe::DataFrame::new(context.state(), plan).execute_stream().await?;
        Ok(rewrite::with_plain_names(batches))
    }
}

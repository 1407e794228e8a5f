//! The catalog's tables that describe this database.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion_pg_catalog::pg_catalog::PgCatalogStaticTables;
use itertools::Itertools;
use runfold::Session;
use runfold::arrow::array::{AsArray, RecordBatch};
use runfold::arrow::datatypes::{DataType, Field, Int32Type, Schema};
use runfold::arrow::json::ReaderBuilder;
use serde_json::{Value, json};

use super::super::rows::wire_type;
use super::super::settings::Settings;
use super::super::sign_in::OWNER;
use super::super::wire::Result;
use crate::describe::{rows_of, spelled, type_name};

const PUBLIC: i32 = 2200;
const PG_CATALOG: i32 = 11;
const OWNER_OID: i32 = 10;
const BTREE: i32 = 403;

/// With their columns. Those that end in `#` are integers.
pub const INFORMATION_TABLES: [(&str, &str); 6] = [
    ("information_schema.schemata", "catalog_name schema_name schema_owner"),
    ("information_schema.tables", "table_catalog table_schema table_name table_type"),
    ("information_schema.views", "table_catalog table_schema table_name view_definition"),
    (
        "information_schema.columns",
        "table_catalog table_schema table_name column_name ordinal_position# column_default is_nullable data_type \
         character_maximum_length# numeric_precision# numeric_scale# datetime_precision# udt_schema udt_name is_identity is_generated",
    ),
    (
        "information_schema.table_constraints",
        "constraint_catalog constraint_schema constraint_name table_catalog table_schema table_name constraint_type",
    ),
    (
        "information_schema.key_column_usage",
        "constraint_catalog constraint_schema constraint_name table_catalog table_schema table_name column_name ordinal_position#",
    ),
];

struct Column {
    name: String,
    data_type: DataType,
    is_nullable: bool,
    default: Option<String>,
    key_position: Option<usize>,
}

impl Column {
    fn digits(&self) -> Option<(i32, i32)> {
        if let DataType::Decimal128(precision, scale) = self.data_type {
            Some((precision.into(), scale.into()))
        } else {
            None
        }
    }

    /// PostgreSQL's `typmod`.
    fn modifier(&self) -> i32 {
        self.digits().map_or(-1, |(precision, scale)| (precision << 16 | scale & 0x7ff) + 4)
    }
}

struct Relation {
    name: String,
    /// Its primary key's index and constraint have the next one.
    oid: i32,
    /// `None` for a table.
    definition: Option<String>,
    rows: f64,
    bytes: String,
    columns: Vec<Column>,
}

impl Relation {
    /// The primary key's columns, each with its number.
    fn key(&self) -> Vec<(usize, &Column)> {
        let numbered = (1..).zip(&self.columns).filter(|(_, column)| column.key_position.is_some());
        numbered.sorted_by_key(|(_, column)| column.key_position).collect()
    }

    fn key_name(&self) -> String {
        format!("{}_pkey", self.name)
    }
}

pub struct Contents<'a> {
    relations: Vec<Relation>,
    settings: &'a Settings,
}

impl<'a> Contents<'a> {
    pub async fn of(session: &Session, settings: &'a Settings) -> Result<Self> {
        let sql = "SELECT c.table_name, column_name, data_type, is_nullable, default_sql, key_position, t.name IS NULL,
                coalesce(v.definition, p.definition), coalesce(row_count, stored_rows), coalesce(t.bytes, v.bytes, 0)
            FROM information_schema.columns c
            LEFT JOIN system.columns s ON s.table_name = c.table_name AND s.name = column_name
            LEFT JOIN system.tables t ON t.name = c.table_name
            LEFT JOIN system.views v ON v.name = c.table_name
            LEFT JOIN information_schema.views p ON p.table_name = c.table_name AND p.table_schema = 'public'
            WHERE c.table_schema = 'public' ORDER BY c.table_name, ordinal_position";
        let (mut relations, mut taken) = (Vec::new(), std::collections::HashSet::new());
        for rows in rows_of(session, sql).await?.chunk_by(|left, right| left[0] == right[0]) {
            let column = |row: &Vec<String>| Column {
                name: row[1].clone(),
                data_type: row[2].parse().unwrap_or(DataType::Utf8),
                is_nullable: row[3] == "YES" || row[6] == "true",
                default: Some(row[4].clone()).filter(|sql| !sql.is_empty()),
                key_position: row[5].parse().ok(),
            };
            // From the name, so that it lasts from one of a tool's queries to the next.
            let first = 16_384 + 2 * (xxhash_rust::xxh3::xxh3_64(rows[0][0].as_bytes()) % (1 << 29)) as i32;
            relations.push(Relation {
                name: rows[0][0].clone(),
                oid: (first..).step_by(2).find(|oid| taken.insert(*oid)).unwrap_or(first),
                definition: (rows[0][6] == "true").then(|| rows[0][7].clone()),
                rows: rows[0][8].parse().unwrap_or(-1.0),
                bytes: rows[0][9].clone(),
                columns: rows.iter().map(column).collect(),
            });
        }
        Ok(Self { relations, settings })
    }

    fn keyed(&self) -> impl Iterator<Item = &Relation> {
        self.relations.iter().filter(|relation| !relation.key().is_empty())
    }

    fn columns(&self) -> impl Iterator<Item = (&Relation, usize, &Column)> {
        self.relations
            .iter()
            .flat_map(|relation| (1..).zip(&relation.columns).map(move |(number, column)| (relation, number, column)))
    }

    /// What the function `lookup` gives.
    pub fn texts(&self, fixed: &PgCatalogStaticTables) -> HashMap<String, String> {
        let mut texts = HashMap::new();
        for batch in fixed.pg_type.data() {
            let (oids, names) =
                (batch.column(0).as_primitive::<Int32Type>().values(), batch.column(1).as_string::<i32>());
            for (oid, name) in oids.iter().zip(names.iter().flatten()) {
                texts.extend([
                    (format!("type {oid} -1"), name.to_owned()),
                    (format!("type named {name}"), oid.to_string()),
                ]);
            }
        }
        for (_, _, column) in self.columns() {
            let (sent, own) = (wire_type(&column.data_type), type_name(&column.data_type));
            let name = if sent == pgwire::api::Type::TEXT || column.data_type == DataType::UInt64 {
                sent.name().into()
            } else {
                own
            };
            texts.insert(format!("type {} {}", sent.oid(), column.modifier()), name);
        }
        for relation in &self.relations {
            let (Relation { oid, name, .. }, key) =
                (relation, relation.key().iter().map(|(_, it)| spelled(&it.name)).join(", "));
            let index = format!(
                "CREATE UNIQUE INDEX {} ON {} USING btree ({key})",
                spelled(&relation.key_name()),
                spelled(name)
            );
            texts.extend(
                [spelled(name), format!("public.{}", spelled(name))]
                    .map(|name| (format!("oid {name}"), oid.to_string())),
            );
            texts.extend([(format!("name {oid}"), spelled(name)), (format!("bytes {oid}"), relation.bytes.clone())]);
            texts.extend([
                (format!("index {}", oid + 1), index),
                (format!("constraint {}", oid + 1), format!("PRIMARY KEY ({key})")),
            ]);
            texts.extend(relation.definition.clone().map(|sql| (format!("view {oid}"), sql)));
        }
        texts.extend(
            self.settings.all().map(|(name, value)| (format!("setting {}", name.to_lowercase()), value.to_owned())),
        );
        texts
    }

    /// A table's rows, unless it is one that never changes. `stock` has its columns.
    pub fn table(&self, name: &str, stock: &Schema) -> Result<Option<RecordBatch>> {
        if let Some((_, columns)) = INFORMATION_TABLES.iter().find(|(own, _)| *own == name) {
            return batch(listed(columns), self.information(name), false).map(Some);
        }
        let class = |oid: i32, name: &str, kind: &str, of: &Relation| {
            json!({"oid": oid, "relname": name, "relkind": kind, "relnamespace": PUBLIC, "relowner": OWNER_OID,
                "relpersistence": "p", "relreplident": "d", "relispopulated": true, "relnatts": of.columns.len(),
                "reltuples": of.rows, "relhasindex": kind == "r" && !of.key().is_empty(), "relam": if kind == "i" { BTREE } else { 0 }})
        };
        let numbers = |relation: &Relation| relation.key().iter().map(|(number, _)| *number).collect_vec();
        let rows: Vec<Value> = match name {
            "pg_tables" | "pg_views" => {
                let rows = self.relations.iter().filter(|it| it.definition.is_some() == (name == "pg_views")).map(|it| {
                    json!({"schemaname": "public", "tablename": it.name, "viewname": it.name, "tableowner": OWNER, "viewowner": OWNER,
                        "definition": it.definition})
                });
                let columns = if name == "pg_views" {
                    "schemaname viewname viewowner definition"
                } else {
                    "schemaname tablename tableowner"
                };
                return batch(listed(columns), rows.collect(), false).map(Some);
            }
            "pg_settings" => {
                let rows = self.settings.all().map(|(name, value)| json!({"name": name, "setting": value}));
                return batch(listed("name setting unit"), rows.collect(), false).map(Some);
            }
            "pg_namespace" => {
                let schemas = [(PG_CATALOG, "pg_catalog"), (PUBLIC, "public")];
                schemas.map(|(oid, name)| json!({"oid": oid, "nspname": name, "nspowner": OWNER_OID})).into()
            }
            "pg_database" => {
                let row = json!({"oid": 1, "datname": "runfold", "datdba": OWNER_OID, "encoding": 6, "datlocprovider": "c",
                    "datcollate": "C", "datctype": "C", "datallowconn": true, "datconnlimit": -1});
                vec![row]
            }
            "pg_class" => {
                let relations = self
                    .relations
                    .iter()
                    .map(|it| class(it.oid, &it.name, if it.definition.is_some() { "v" } else { "r" }, it));
                relations.chain(self.keyed().map(|it| class(it.oid + 1, &it.key_name(), "i", it))).collect()
            }
            "pg_attribute" => {
                let row = |(relation, number, column): (&Relation, usize, &Column)| {
                    json!({"attrelid": relation.oid, "attname": column.name, "attnum": number, "attnotnull": !column.is_nullable,
                        "atttypid": wire_type(&column.data_type).oid(), "atttypmod": column.modifier(), "attidentity": "",
                        "attgenerated": "", "attstorage": "p", "attcompression": "", "attislocal": true, "attstattarget": null,
                        "atthasdef": column.default.is_some(), "attdefault": column.default})
                };
                self.columns().map(row).collect()
            }
            "pg_attrdef" => {
                let row = |(relation, number, column): (&Relation, usize, &Column)| {
                    Some(json!({"adrelid": relation.oid, "adnum": number, "adbin": column.default.as_ref()?}))
                };
                self.columns().filter_map(row).collect()
            }
            "pg_index" => {
                let row = |it: &Relation| {
                    json!({"indexrelid": it.oid + 1, "indrelid": it.oid, "indkey": numbers(it), "indnatts": it.key().len(),
                        "indnkeyatts": it.key().len(), "indisunique": true, "indisprimary": true, "indisvalid": true, "indisready": true})
                };
                self.keyed().map(row).collect()
            }
            "pg_constraint" => {
                let row = |it: &Relation| {
                    json!({"oid": it.oid + 1, "conname": it.key_name(), "connamespace": PUBLIC, "contype": "p", "conrelid": it.oid,
                        "conindid": it.oid + 1, "conkey": numbers(it), "convalidated": true, "conislocal": true})
                };
                self.keyed().map(row).collect()
            }
            _ => return Ok(None),
        };
        let field = |field: &Arc<Field>| match &field.name()[..] {
            name @ ("indkey" | "indclass" | "conkey" | "confkey") => {
                Field::new(name, DataType::new_list(DataType::Int16, true), true)
            }
            name => Field::new(name, field.data_type().clone(), true),
        };
        let lacking = match name {
            // DataFusion can't plan the subquery by which tools find a default, so it is rewritten to this.
            "pg_attribute" => "attdefault",
            "pg_class" => "relacl reloptions",
            "pg_database" => "datlocprovider datlocale daticurules",
            _ => "",
        };
        let lacking = listed(lacking).into_iter().filter(|field| stock.index_of(field.name()).is_err());
        batch(stock.fields().iter().map(field).chain(lacking).collect(), rows, true).map(Some)
    }

    fn information(&self, table: &str) -> Vec<Value> {
        let of = |relation: &Relation, more: Value| {
            let mut row = json!({"table_catalog": "runfold", "table_schema": "public", "table_name": relation.name,
                "constraint_catalog": "runfold", "constraint_schema": "public", "constraint_name": relation.key_name()});
            row.as_object_mut().into_iter().for_each(|row| row.extend(more.as_object().cloned().unwrap_or_default()));
            row
        };
        let (relations, views) = (self.relations.iter(), self.relations.iter().filter(|it| it.definition.is_some()));
        let column = |(relation, number, column): (&Relation, usize, &Column)| {
            let (sent, (precision, scale)) = (wire_type(&column.data_type), column.digits().unzip());
            let name = if [pgwire::api::Type::TEXT, pgwire::api::Type::NUMERIC].contains(&sent) {
                sent.name().into()
            } else {
                type_name(&column.data_type)
            };
            of(
                relation,
                json!({"column_name": column.name, "ordinal_position": number, "column_default": column.default,
                "is_nullable": if column.is_nullable { "YES" } else { "NO" }, "data_type": name, "numeric_precision": precision,
                "numeric_scale": scale, "udt_schema": "pg_catalog", "udt_name": sent.name(), "is_identity": "NO", "is_generated": "NEVER"}),
            )
        };
        let key_columns = |it: &Relation| {
            let row = |(_, column): &(usize, &Column)| {
                of(it, json!({"column_name": column.name, "ordinal_position": column.key_position}))
            };
            it.key().iter().map(row).collect_vec()
        };
        match table.trim_start_matches("information_schema.") {
            "schemata" => vec![json!({"catalog_name": "runfold", "schema_name": "public", "schema_owner": OWNER})],
            "tables" => relations
                .map(|it| of(it, json!({"table_type": if it.definition.is_some() { "VIEW" } else { "BASE TABLE" }})))
                .collect(),
            "views" => views.map(|it| of(it, json!({"view_definition": it.definition}))).collect(),
            "columns" => self.columns().map(column).collect(),
            "table_constraints" => self.keyed().map(|it| of(it, json!({"constraint_type": "PRIMARY KEY"}))).collect(),
            _ => self.keyed().flat_map(key_columns).collect(),
        }
    }
}

fn listed(columns: &str) -> Vec<Field> {
    let field = |name: &str| {
        Field::new(name.trim_end_matches('#'), if name.ends_with('#') { DataType::Int32 } else { DataType::Utf8 }, true)
    };
    columns.split_whitespace().map(field).collect()
}

/// What a row leaves out is NULL or, `with_zeros`, false or 0 where its type has those.
fn batch(fields: Vec<Field>, mut rows: Vec<Value>, with_zeros: bool) -> Result<RecordBatch> {
    for row in rows.iter_mut().filter_map(Value::as_object_mut).filter(|_| with_zeros) {
        for field in
            fields.iter().filter(|field| field.data_type().is_numeric() || field.data_type() == &DataType::Boolean)
        {
            row.entry(field.name()).or_insert(if field.data_type().is_numeric() { json!(0) } else { json!(false) });
        }
    }
    let schema = Arc::new(Schema::new(fields));
    let mut decoder = ReaderBuilder::new(Arc::clone(&schema)).with_batch_size(rows.len() + 1).build_decoder()?;
    decoder.serialize(&rows)?;
    Ok(decoder.flush()?.unwrap_or_else(|| RecordBatch::new_empty(schema)))
}

//! A continuous view through the Rust API: `cargo run --example quick_start`.

use std::sync::Arc;

use runfold::Database;
use runfold::arrow::array::{ArrayRef, Float64Array, Int32Array, RecordBatch};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // `Database::open("metrics")` would keep it in a folder.
    let db = Database::in_memory().await?;
    db.sql("CREATE TABLE readings (device INT NOT NULL, temp DOUBLE, at TIMESTAMPTZ DEFAULT now())").await?;
    db.sql(
        "CREATE VIEW by_device WITH (CONTINUOUS) AS SELECT device, count(*), avg(temp) FROM readings GROUP BY device",
    )
    .await?;

    let batch = RecordBatch::try_from_iter([
        ("device", Arc::new(Int32Array::from(vec![1, 1, 2])) as ArrayRef),
        ("temp", Arc::new(Float64Array::from(vec![20.5, 21.5, 30.0]))),
    ])?;
    db.append("readings", batch).await?;

    db.sql("SELECT * FROM by_device ORDER BY device").await?.show().await?;
    Ok(db.close().await?)
}

//! Runfold inside a program's own DataFusion context: `cargo run --example own_context`.

use runfold::Database;
use runfold::datafusion::prelude::SessionContext;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let db = Database::in_memory().await?;
    db.sql("CREATE TABLE readings (device INT, temp DOUBLE)").await?;
    db.sql(
        "CREATE VIEW by_device WITH (CONTINUOUS) AS SELECT device, count(*), max(temp) FROM readings GROUP BY device",
    )
    .await?;

    let context = SessionContext::new();
    db.install(&context, "metrics")?;
    context.sql("CREATE TABLE rooms (device INT, room TEXT) AS VALUES (1, 'kitchen'), (2, 'attic')").await?;

    // DataFusion runs an INSERT when it is collected. The table and its views commit together.
    context.sql("INSERT INTO metrics.readings VALUES (1, 20.5), (1, 23.0), (2, 31.0)").await?.collect().await?;
    context
        .sql("SELECT room, count, max FROM metrics.by_device JOIN rooms USING (device) ORDER BY room")
        .await?
        .show()
        .await?;

    // One view alone needs nothing else installed.
    let other = SessionContext::new();
    other.register_table("latest", db.table_provider("by_device")?)?;
    other.sql("SELECT max FROM latest WHERE device = 2").await?.show().await?;
    Ok(db.close().await?)
}

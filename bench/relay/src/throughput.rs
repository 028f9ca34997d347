//! Measures the draining of a backlog. The timer runs from the relay's start until the table is empty.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use consignor::Topic;
use consignor_outbox::Outbox;
use redis::aio::MultiplexedConnection;
use sqlx::{Executor, PgPool, Row};

use crate::fixture::{Fixture, KeyDistribution, Order};

const ROW_COUNT: u64 = 100_000;

#[derive(Clone, Copy)]
pub enum Implementation {
    Raw,
    Consignor,
}

/// Returns the rate, in messages per second.
pub async fn measure(implementation: Implementation, keys: KeyDistribution) -> Result<f64> {
    let Fixture { pool, outbox, broker, mut redis } = Fixture::create_empty().await?;
    fill_outbox(&pool, &outbox, keys).await?;
    let last_sequence: i64 =
        sqlx::query_scalar("SELECT max(seq) FROM bench_relay.outbox").fetch_one(&pool).await?;

    let start_time = Instant::now();
    let relay_task = match implementation {
        Implementation::Raw => tokio::spawn(run_raw_relay(pool.clone(), redis.clone())),
        Implementation::Consignor => {
            let relay = outbox.relay(&broker).run_until(std::future::pending::<()>());
            tokio::spawn(async { Ok(relay.await?) })
        }
    };
    let find_last_row = || sqlx::query("SELECT FROM bench_relay.outbox WHERE seq = $1").bind(last_sequence);
    let mut connection = pool.acquire().await?;
    while !relay_task.is_finished() && find_last_row().fetch_optional(&mut *connection).await?.is_some() {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    let seconds = start_time.elapsed().as_secs_f64();
    relay_task.abort();
    relay_task.await.unwrap_or(Ok(()))?;

    let remaining_count = outbox.backlog().await?.waiting;
    let stored_count: u64 = redis::cmd("XLEN").arg(Order::NAME).query_async(&mut redis).await?;
    ensure!(
        (remaining_count, stored_count) == (0, ROW_COUNT),
        "the outbox has {remaining_count} rows and the stream has {stored_count} entries, expected 0 and {ROW_COUNT}"
    );
    Ok(ROW_COUNT as f64 / seconds)
}

async fn fill_outbox(pool: &PgPool, outbox: &Outbox, keys: KeyDistribution) -> Result<()> {
    let orders: Vec<_> = (0..ROW_COUNT).map(Order::create_sample).collect();
    let publisher = consignor::BrokerExt::publisher(outbox);
    let batch = publisher.batch::<Order>(&orders).each(|order, m| match order.get_key(keys) {
        Some(key) => m.key(key),
        None => m,
    });
    batch.publish().await?;
    // The raw relay's query plans depend on table statistics, and no checkpoint should run during a measurement.
    pool.execute("VACUUM ANALYZE bench_relay.outbox").await?;
    pool.execute("CHECKPOINT").await?;
    Ok(())
}

/// Repeatedly selects 1,000 rows, publishes them in one pipeline, and deletes them. It tracks no per-record results,
/// and does not keep order after a failure.
async fn run_raw_relay(pool: PgPool, mut redis: MultiplexedConnection) -> Result<()> {
    let mut connection = pool.acquire().await?;
    loop {
        let select = sqlx::query(
            "SELECT seq, topic, id, key, payload FROM bench_relay.outbox ORDER BY seq LIMIT 1000",
        );
        let rows = select.fetch_all(&mut *connection).await?;
        if rows.is_empty() {
            return Ok(());
        }
        let mut pipeline = redis::Pipeline::with_capacity(rows.len());
        for row in &rows {
            let (topic, id, payload): (&str, &str, &[u8]) = (row.get(1), row.get(2), row.get(4));
            pipeline.cmd("XADD").arg((topic, "*", "payload", payload, "id", id));
            if let Some(key) = row.get::<Option<&[u8]>, _>(3) {
                pipeline.arg(("key", key));
            }
        }
        pipeline.exec_async(&mut redis).await?;
        let sequences: Vec<i64> = rows.iter().map(|row| row.get(0)).collect();
        let delete = sqlx::query("DELETE FROM bench_relay.outbox WHERE seq = ANY($1)");
        delete.bind(sequences).execute(&mut *connection).await?;
    }
}

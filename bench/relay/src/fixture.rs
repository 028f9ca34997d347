//! An empty outbox and an empty stream, for one measurement.

use anyhow::{Context as _, Result};
use consignor::redis::prelude::*;
use consignor_outbox::Outbox;
use redis::aio::MultiplexedConnection;
use redis::{AsyncCommands, AsyncConnectionConfig};
use serde::{Deserialize, Serialize};
use sqlx::{Executor, PgPool};

/// About 100 bytes of JSON.
#[derive(Serialize, Deserialize, Topic)]
#[topic("bench-orders")]
pub struct Order {
    pub id: u64,
    customer: String,
    sku: String,
    quantity: u64,
    amount: u64,
}

#[derive(Clone, Copy)]
pub enum KeyDistribution {
    None,
    Distinct,
    One,
}

impl Order {
    pub fn create_sample(id: u64) -> Self {
        let customer = format!("customer-{id:06}");
        let sku = format!("sku-{:08}", id % 9_973);
        Self { id, customer, sku, quantity: id % 7, amount: 100 + id }
    }

    pub fn get_key(&self, keys: KeyDistribution) -> Option<&str> {
        match keys {
            KeyDistribution::None => None,
            KeyDistribution::Distinct => Some(&self.customer),
            KeyDistribution::One => Some("customer-000000"),
        }
    }
}

pub struct Fixture {
    pub pool: PgPool,
    pub outbox: Outbox,
    pub broker: RedisBroker,
    pub redis: MultiplexedConnection,
}

impl Fixture {
    /// Deletes the schema `bench_relay` and the stream `bench-orders`.
    pub async fn create_empty() -> Result<Self> {
        let url =
            |name| std::env::var(name).with_context(|| format!("{name} is not set; use scripts/bench relay"));
        let pool = PgPool::connect(&url("CONSIGNOR_POSTGRES_URL")?).await?;
        let redis_url = url("CONSIGNOR_REDIS_URL")?;
        pool.execute("DROP SCHEMA IF EXISTS bench_relay CASCADE").await?;
        let outbox = Outbox::new(pool.clone()).schema("bench_relay");
        outbox.migrate().await?;
        let client = redis::Client::open(&*redis_url)?;
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let mut redis = client.get_multiplexed_async_connection_with_config(&config).await?;
        let () = redis.del(Order::NAME).await?;
        let broker = RedisBroker::new(redis_url);
        broker.declare::<Order>().await?;
        Ok(Self { pool, outbox, broker, redis })
    }
}

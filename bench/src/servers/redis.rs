//! A plain Redis client.

use std::collections::HashMap;

use anyhow::Result;
use redis::aio::MultiplexedConnection;
use redis::streams::StreamInfoGroupsReply;
use redis::{AsyncCommands, AsyncConnectionConfig, Client, Value, from_redis_value};

use crate::benchmark_run::BenchmarkRun;
use crate::names::{NAME_MARKER, ORDERS, get_group_name};
use crate::verifier::{ResultVerifier, run_and_verify};

pub fn get_url() -> Result<String> {
    super::get_env_url("CONSIGNOR_REDIS_URL")
}

pub async fn connect() -> Result<MultiplexedConnection> {
    // Blocking reads and large deletes exceed the default response timeout.
    let config = AsyncConnectionConfig::new().set_response_timeout(None);
    Ok(Client::open(get_url()?)?.get_multiplexed_async_connection_with_config(&config).await?)
}

pub async fn run_with_server(benchmark: BenchmarkRun, work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut server = Server(connect().await?);
    server.delete_all().await?;
    let result = run_and_verify(benchmark, &mut server, work).await;
    result.and(server.delete_all().await)
}

struct Server(MultiplexedConnection);

impl Server {
    /// Uses DEL, because UNLINK would free the memory during the next measurement.
    async fn delete_all(&mut self) -> Result<()> {
        let mut keys: Vec<Vec<u8>> = self.0.keys(format!("*{NAME_MARKER}*")).await?;
        // Consignor's own keys may mark the topic as keyed by an earlier run, which would enable the consumer lock.
        keys.extend(self.0.keys::<_, Vec<Vec<u8>>>("consignor\x1f*").await?);
        if !keys.is_empty() {
            let () = self.0.del(keys).await?;
        }
        Ok(())
    }
}

impl ResultVerifier for Server {
    async fn is_fully_acked(&mut self) -> Result<bool> {
        let mut query = redis::pipe();
        query.xinfo_stream(ORDERS).xinfo_groups(ORDERS);
        let (mut stream, groups): (HashMap<String, Value>, StreamInfoGroupsReply) =
            query.query_async(&mut self.0).await?;
        let last_id: String = from_redis_value(stream.remove("last-generated-id").unwrap_or(Value::Nil))?;
        let group_info = groups.groups.iter().find(|info| info.name == get_group_name());
        Ok(group_info.is_some_and(|info| info.pending == 0 && info.last_delivered_id == last_id))
    }

    async fn count_records(&mut self, topic: &str) -> Result<usize> {
        Ok(self.0.xlen(topic).await?)
    }
}

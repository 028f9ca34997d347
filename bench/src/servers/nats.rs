//! A plain NATS client. It creates the streams, so that all implementations use the same configuration.

use anyhow::{Result, ensure};
use async_nats::{Client, jetstream};
use serde_json::{Value, json};

use crate::benchmark_run::BenchmarkRun;
use crate::names::{CREDITS, DEBITS, NAME_MARKER, ORDERS, RECEIPTS};
use crate::verifier::{ResultVerifier, run_and_verify};

/// All outputs share one stream, so that a transaction can span their subjects. The input stream is named `ORDERS`.
const OUTPUT_STREAM: &str = "bench-outputs";

pub fn get_url() -> Result<String> {
    super::get_env_url("CONSIGNOR_NATS_URL")
}

pub async fn connect() -> Result<Client> {
    Ok(async_nats::connect(get_url()?).await?)
}

pub async fn run_with_server(benchmark: BenchmarkRun, work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut server = Server { api: jetstream::new(connect().await?), order_count: benchmark.messages };
    server.delete_all().await?;
    server.create_stream(ORDERS, &[ORDERS]).await?;
    server.create_stream(OUTPUT_STREAM, &[RECEIPTS, DEBITS, CREDITS]).await?;
    let result = run_and_verify(benchmark, &mut server, work).await;
    result.and(server.delete_all().await)
}

struct Server {
    api: jetstream::Context,
    order_count: usize,
}

impl Server {
    async fn send_request(&self, subject: String, request: Value) -> Result<Value> {
        let reply: Value = self.api.request(subject, &request).await?;
        ensure!(reply.get("error").is_none(), "{reply}");
        Ok(reply)
    }

    async fn delete_all(&self) -> Result<()> {
        let reply = self.send_request("STREAM.NAMES".into(), json!({})).await?;
        let names = reply["streams"].as_array().into_iter().flatten().filter_map(Value::as_str);
        for name in names.filter(|name| name.contains(NAME_MARKER)) {
            self.api.delete_stream(name).await?;
        }
        Ok(())
    }

    async fn create_stream(&self, name: &str, subjects: &[&str]) -> Result<()> {
        let config = json!({
            "name": name,
            "subjects": subjects,
            "storage": "file",
            "allow_atomic": true,
            "allow_batched": true,
        });
        self.send_request(format!("STREAM.CREATE.{name}"), config).await.map(drop)
    }
}

impl ResultVerifier for Server {
    async fn is_fully_acked(&mut self) -> Result<bool> {
        let reply = self.send_request(format!("CONSUMER.LIST.{ORDERS}"), json!({})).await?;
        let is_drained = |consumer: &Value| {
            consumer["delivered"]["consumer_seq"].as_u64() >= Some(self.order_count as u64)
                && consumer["num_pending"] == 0
                && consumer["num_ack_pending"] == 0
        };
        Ok(reply["consumers"].as_array().into_iter().flatten().any(is_drained))
    }

    async fn count_records(&mut self, topic: &str) -> Result<usize> {
        let stream = if topic == ORDERS { ORDERS } else { OUTPUT_STREAM };
        let reply =
            self.send_request(format!("STREAM.INFO.{stream}"), json!({ "subjects_filter": topic })).await?;
        Ok(reply["state"]["subjects"][topic].as_u64().unwrap_or(0) as usize)
    }
}

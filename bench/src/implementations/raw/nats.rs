//! The raw NATS client: fast ingest for plain publishes, atomic batches for transactions, and one ack per order.

use anyhow::{Context, Result, ensure};
use async_nats::jetstream::consumer::pull;
use async_nats::{Client, HeaderMap, Message, Subscriber, jetstream};
use futures::StreamExt;
use serde_json::Value;

use super::records::{Record, RecordBuffer, handle_order};
use crate::benchmark_run::BenchmarkRun;
use crate::meter::METER;
use crate::names::{ORDERS, get_group_name};
use crate::servers::nats::connect;

/// With two records per order, this fills an atomic batch.
const BATCH_SIZE: usize = 500;

pub async fn run(benchmark: BenchmarkRun) -> Result<()> {
    publish(benchmark).await?;
    if benchmark.workload.consumes() { consume_orders(benchmark).await } else { Ok(()) }
}

pub async fn publish(benchmark: BenchmarkRun) -> Result<()> {
    let mut writer = Writer::new(connect().await?).await?;
    let mut buffer = RecordBuffer::default();
    benchmark
        .publish_orders(async |orders| {
            writer.send_fast_ingest(buffer.encode_orders(benchmark, orders)?).await
        })
        .await
}

async fn consume_orders(benchmark: BenchmarkRun) -> Result<()> {
    let client = connect().await?;
    let mut writer = Writer::new(client.clone()).await?;
    let mut buffer = RecordBuffer::default();
    let config = pull::Config {
        durable_name: Some(get_group_name().into()),
        max_ack_pending: 10_000,
        ..Default::default()
    };
    let consumer = jetstream::new(client.clone()).create_consumer_on_stream(config, ORDERS).await?;
    let messages = consumer.stream().max_messages_per_batch(4 * BATCH_SIZE).messages().await?;
    let mut batches = messages.ready_chunks(BATCH_SIZE);
    while !METER.has_handled_all() {
        let batch = batches.next().await.context("the consumer ended")?;
        let batch = batch.into_iter().collect::<Result<Vec<_>, _>>()?;
        METER.record_handled(batch.len());
        batch
            .iter()
            .try_for_each(|message| handle_order(benchmark.workload, &message.payload, &mut buffer))?;
        if benchmark.workload.is_transactional() {
            writer.commit(buffer.take_records()).await?;
        } else {
            writer.send_fast_ingest(buffer.take_records()).await?;
        }
        for message in batch {
            let subject = message.message.reply.context("a delivery has no ack subject")?;
            client.publish(subject, Vec::new().into()).await?;
        }
    }
    Ok(client.flush().await?)
}

struct Writer {
    client: Client,
    inbox: String,
    replies: Subscriber,
    batch_count: u64,
}

impl Writer {
    async fn new(client: Client) -> Result<Self> {
        let inbox = client.new_inbox();
        let replies = client.subscribe(format!("{inbox}.>")).await?;
        Ok(Self { client, inbox, replies, batch_count: 0 })
    }

    /// Publishes `records` with fast ingest, whose control fields are encoded in the reply subject.
    async fn send_fast_ingest(&mut self, records: Vec<Record>) -> Result<()> {
        const START: u8 = 0;
        const APPEND: u8 = 1;
        const FINISH: u8 = 2;
        let count = records.len();
        self.batch_count += 1;
        for (sequence, record) in (1..).zip(records) {
            let operation = if sequence == count {
                FINISH
            } else if sequence == 1 {
                START
            } else {
                APPEND
            };
            let reply = format!("{}.{}.1000.fail.{sequence}.{operation}.$FI", self.inbox, self.batch_count);
            let headers = create_headers(&record);
            self.client
                .publish_with_reply_and_headers(record.topic, reply, headers, record.payload.into())
                .await?;
        }
        while count > 0
            && parse_response(self.replies.next().await.context("the inbox closed")?)?["count"] != count
        {
        }
        Ok(())
    }

    /// Publishes `records` as one atomic batch, which has one publish ack.
    async fn commit(&mut self, records: Vec<Record>) -> Result<()> {
        let count = records.len();
        self.batch_count += 1;
        for (sequence, record) in (1..).zip(records) {
            let mut headers = create_headers(&record);
            headers.insert("Nats-Batch-Id", self.batch_count.to_string());
            headers.insert("Nats-Batch-Sequence", sequence.to_string());
            if sequence < count {
                self.client.publish_with_headers(record.topic, headers, record.payload.into()).await?;
            } else {
                headers.insert("Nats-Batch-Commit", "1");
                parse_response(
                    self.client.request_with_headers(record.topic, headers, record.payload.into()).await?,
                )?;
            }
        }
        Ok(())
    }
}

fn create_headers(record: &Record) -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert(async_nats::header::NATS_MESSAGE_ID, record.id.as_str());
    if let Some(key) = &record.key {
        headers.insert("key", key.as_str());
    }
    headers
}

fn parse_response(reply: Message) -> Result<Value> {
    let response: Value = serde_json::from_slice(&reply.payload)?;
    ensure!(response.get("error").is_none(), "{response}");
    Ok(response)
}

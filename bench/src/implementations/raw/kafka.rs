//! The raw Kafka client: one thread that commits all available orders, up to `MAX_COMMIT_SIZE` at once.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::Serialize;

use super::records::{Encoder, Sink, get_key, handle_order};
use crate::benchmark_run::BenchmarkRun;
use crate::matrix::Workload;
use crate::meter::METER;
use crate::names::{ORDERS, get_group_name};
use crate::servers::kafka::{PARTITIONS, TIMEOUT, create_config};

const MAX_COMMIT_SIZE: usize = 10_000;

pub async fn run(benchmark: BenchmarkRun) -> Result<()> {
    publish(benchmark).await?;
    if benchmark.workload == Workload::Publish {
        return Ok(());
    }
    tokio::task::spawn_blocking(move || consume_orders(benchmark.workload)).await?
}

pub async fn publish(benchmark: BenchmarkRun) -> Result<()> {
    let mut writer = Writer::new(false, &[ORDERS])?;
    benchmark
        .publish_orders(async |orders| {
            orders.iter().try_for_each(|order| writer.send(ORDERS, get_key(benchmark, order), order))?;
            writer.flush()
        })
        .await
}

fn consume_orders(workload: Workload) -> Result<()> {
    let transactional = workload.is_transactional();
    let mut writer = Writer::new(transactional, workload.get_output_topics())?;
    let settings = [
        ("group.id", get_group_name()),
        ("auto.offset.reset", "earliest"),
        ("enable.auto.commit", "false"),
        // By default, fetching pauses for a second whenever the local queue is full.
        ("fetch.queue.backoff.ms", "5"),
    ];
    let consumer: BaseConsumer = create_config(&settings)?.create()?;
    consumer.subscribe(&[ORDERS])?;

    while !METER.has_handled_all() {
        if transactional {
            writer.producer.begin_transaction()?;
        }
        let offsets = handle_available_orders(workload, &consumer, &mut writer)?;
        if transactional {
            let group_metadata = consumer.group_metadata().context("the consumer has no group")?;
            writer.producer.send_offsets_to_transaction(&offsets, &group_metadata, TIMEOUT)?;
            writer.flush()?;
            writer.producer.commit_transaction(TIMEOUT)?;
        } else {
            writer.flush()?;
            consumer.commit(&offsets, CommitMode::Async)?;
        }
    }
    Ok(())
}

/// Waits for one order, handles it and any others that are available, and returns the offsets to commit.
fn handle_available_orders(
    workload: Workload,
    consumer: &BaseConsumer,
    writer: &mut Writer,
) -> Result<TopicPartitionList> {
    // `poll` also returns `None` after it has processed a rebalance or a commit event.
    let first = loop {
        if let Some(message) = consumer.poll(TIMEOUT) {
            break message;
        }
    };
    METER.start();
    let rest = std::iter::from_fn(|| consumer.poll(Duration::ZERO));
    let mut next_offsets = [None; PARTITIONS as usize];
    let mut handled_count = 0;
    for message in [first].into_iter().chain(rest).take(MAX_COMMIT_SIZE) {
        let message = message?;
        handle_order(workload, message.payload().unwrap_or_default(), writer)?;
        next_offsets[message.partition() as usize] = Some(message.offset() + 1);
        handled_count += 1;
    }
    METER.record_handled(handled_count);

    let mut offsets = TopicPartitionList::new();
    for (partition, next) in (0..).zip(next_offsets) {
        if let Some(next) = next {
            offsets.add_partition_offset(ORDERS, partition, Offset::Offset(next))?;
        }
    }
    Ok(offsets)
}

struct Writer {
    producer: ThreadedProducer<DefaultProducerContext>,
    encoder: Encoder,
}

impl Writer {
    fn new(transactional: bool, topics: &[&str]) -> Result<Self> {
        let identity = if transactional {
            ("transactional.id", get_group_name())
        } else {
            ("enable.idempotence", "true")
        };
        // Kafka makes a transaction retry if it closely follows another, by default after 100 ms.
        let producer: ThreadedProducer<_> =
            create_config(&[identity, ("retry.backoff.ms", "5")])?.create()?;
        if transactional {
            producer.init_transactions(TIMEOUT)?;
        }
        for &topic in topics {
            producer.client().fetch_metadata(Some(topic), TIMEOUT)?;
        }
        Ok(Self { producer, encoder: Encoder::default() })
    }

    fn send(&mut self, topic: &str, key: Option<&str>, message: &impl Serialize) -> Result<()> {
        let (id, payload) = self.encoder.encode(message)?;
        let headers = OwnedHeaders::new_with_capacity(1).insert(Header { key: "id", value: Some(id) });
        let record = BaseRecord { key, ..BaseRecord::to(topic).payload(payload).headers(headers) };
        Ok(self.producer.send(record).map_err(|(error, _)| error)?)
    }

    /// Calls the C function, which returns on completion, because rdkafka's `flush` polls in steps of 100 ms.
    fn flush(&self) -> Result<()> {
        let client = self.producer.client().native_ptr();
        // SAFETY: `self.producer` keeps the client alive, and the function is thread-safe.
        let code = unsafe { rdkafka::bindings::rd_kafka_flush(client, TIMEOUT.as_millis() as i32) };
        ensure!(code == RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR, "rd_kafka_flush failed: {code:?}");
        Ok(())
    }
}

impl Sink for Writer {
    fn write_record(&mut self, topic: &'static str, message: &impl Serialize) -> Result<()> {
        self.send(topic, None, message)
    }
}

//! The raw RabbitMQ client: it pipelines all records of a batch, and acks the batch with one cumulative ack.

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use futures::future::try_join_all;
use lapin::options::{BasicAckOptions, BasicPublishOptions};
use lapin::{BasicProperties, Channel};

use super::records::{Record, RecordBuffer, handle_order};
use crate::benchmark_run::BenchmarkRun;
use crate::meter::METER;
use crate::names::{ORDERS, get_group_name};
use crate::servers::rabbitmq::connect;

const BATCH_SIZE: u16 = 1_000;
const PERSISTENT: u8 = 2;

pub async fn run(benchmark: BenchmarkRun) -> Result<()> {
    publish(benchmark).await?;
    if benchmark.workload.consumes() { consume_orders(benchmark).await } else { Ok(()) }
}

pub async fn publish(benchmark: BenchmarkRun) -> Result<()> {
    let writer = connect().await?;
    let mut buffer = RecordBuffer::default();
    writer.confirm_select(Default::default()).await?;
    benchmark
        .publish_orders(async |orders| send_records(&writer, buffer.encode_orders(benchmark, orders)?).await)
        .await
}

async fn consume_orders(benchmark: BenchmarkRun) -> Result<()> {
    let reader = connect().await?;
    let writer = connect().await?;
    let mut buffer = RecordBuffer::default();
    let transactional = benchmark.workload.is_transactional();
    if transactional {
        writer.tx_select().await?;
    } else {
        writer.confirm_select(Default::default()).await?;
    }
    reader.basic_qos(2 * BATCH_SIZE, Default::default()).await?;
    let consumer = reader
        .basic_consume(ORDERS.into(), get_group_name().into(), Default::default(), Default::default())
        .await?;
    let mut batches = consumer.ready_chunks(BATCH_SIZE.into());
    while !METER.has_handled_all() {
        let batch = batches.next().await.context("the consumer ended")?;
        let batch = batch.into_iter().collect::<Result<Vec<_>, _>>()?;
        METER.record_handled(batch.len());
        batch
            .iter()
            .try_for_each(|delivery| handle_order(benchmark.workload, &delivery.data, &mut buffer))?;
        send_records(&writer, buffer.take_records()).await?;
        if transactional {
            writer.tx_commit().await?;
        }
        reader.basic_ack(batch[batch.len() - 1].delivery_tag, BasicAckOptions { multiple: true }).await?;
    }
    Ok(reader.close(200, "done".into()).await?)
}

/// On a channel in confirm mode, this waits for the confirms.
async fn send_records(writer: &Channel, records: Vec<Record>) -> Result<()> {
    let sends = records.into_iter().map(async |record| {
        let options = BasicPublishOptions { mandatory: true, ..Default::default() };
        let mut properties =
            BasicProperties::default().with_delivery_mode(PERSISTENT).with_message_id(record.id.into());
        if let Some(key) = record.key {
            properties = properties.with_correlation_id(key.into());
        }
        let confirm = writer
            .basic_publish("".into(), record.topic.into(), options, &record.payload, properties)
            .await?;
        ensure!(!confirm.await?.is_nack(), "the server nacked a record");
        Ok(())
    });
    try_join_all(sends).await.map(drop)
}

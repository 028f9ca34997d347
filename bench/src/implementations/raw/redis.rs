//! The raw Redis client: one connection prefetches batches while another writes and acks them.

use anyhow::{Context, Result, bail};
use redis::aio::MultiplexedConnection;
use redis::{AsyncCommands, Cmd, Pipeline, Value};
use serde::Serialize;
use tokio::sync::mpsc;

use super::records::{Encoder, Sink, get_key, handle_order};
use crate::benchmark_run::BenchmarkRun;
use crate::matrix::Workload;
use crate::meter::METER;
use crate::names::{ORDERS, get_group_name};
use crate::servers::redis::connect;

const BATCH_SIZE: usize = 1_000;
const CONSUMER: &str = "raw";
const PAYLOAD_FIELD: &str = "payload";

/// Adds records and acks their inputs, unless another consumer has claimed one of those.
/// ARGV: group, consumer, payload field, n, n entry ids, then stream, id and payload per record.
const COMMIT_SCRIPT: &str = "
    local group, consumer, field, inputs = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
    local first, last = 5, 4 + inputs
    local owned = redis.call('XPENDING', KEYS[1], group, ARGV[first], ARGV[last], inputs, consumer)
    if #owned < inputs then return redis.error_reply('an input belongs to another consumer') end
    for i = last + 1, #ARGV, 3 do
        redis.call('XADD', ARGV[i], '*', field, ARGV[i + 2], 'id', ARGV[i + 1])
    end
    return redis.call('XACK', KEYS[1], group, unpack(ARGV, first, last))";

pub async fn run(benchmark: BenchmarkRun) -> Result<()> {
    publish(benchmark, PAYLOAD_FIELD).await?;
    if benchmark.workload == Workload::Publish { Ok(()) } else { consume_orders(benchmark.workload).await }
}

/// Also builds the peers' backlogs, with each peer's own `payload_field`.
pub async fn publish(benchmark: BenchmarkRun, payload_field: &str) -> Result<()> {
    let mut connection = connect().await?;
    let mut encoder = Encoder::default();
    let () = connection.xgroup_create_mkstream(ORDERS, get_group_name(), 0).await?;
    benchmark
        .publish_orders(async |orders| {
            let mut sink = PipelineSink {
                pipeline: Pipeline::with_capacity(orders.len()),
                encoder: &mut encoder,
                payload_field,
            };
            for order in orders {
                sink.write_record(ORDERS, order)?;
                if let Some(key) = get_key(benchmark, order) {
                    sink.pipeline.arg(("key", key));
                }
            }
            Ok(sink.pipeline.exec_async(&mut connection).await?)
        })
        .await
}

async fn consume_orders(workload: Workload) -> Result<()> {
    let mut writer = connect().await?;
    let mut encoder = Encoder::default();
    let mut batches = spawn_reader(connect().await?);
    while !METER.has_handled_all() {
        let batch = parse_entries(batches.recv().await.context("the reader ended")??)?;
        METER.record_handled(batch.len());
        let ids: Vec<&[u8]> = batch.iter().map(|entry| &entry.id[..]).collect();
        if workload.is_transactional() {
            let mut commit = ScriptSink { command: redis::cmd("EVAL"), encoder: &mut encoder };
            commit
                .command
                .arg((COMMIT_SCRIPT, 1, ORDERS, get_group_name(), CONSUMER, PAYLOAD_FIELD, ids.len()))
                .arg(ids);
            batch.iter().try_for_each(|entry| handle_order(workload, &entry.payload, &mut commit))?;
            commit.command.exec_async(&mut writer).await?;
        } else {
            let mut sink = PipelineSink {
                pipeline: Pipeline::new(),
                encoder: &mut encoder,
                payload_field: PAYLOAD_FIELD,
            };
            batch.iter().try_for_each(|entry| handle_order(workload, &entry.payload, &mut sink))?;
            sink.pipeline.xack(ORDERS, get_group_name(), &ids).exec_async(&mut writer).await?;
        }
    }
    Ok(())
}

/// Spawns a task that prefetches batches until the backlog is empty.
fn spawn_reader(mut connection: MultiplexedConnection) -> mpsc::Receiver<redis::RedisResult<Value>> {
    let (sender, batches) = mpsc::channel(2);
    tokio::spawn(async move {
        let mut read = redis::cmd("XREADGROUP");
        read.arg(("GROUP", get_group_name(), CONSUMER, "COUNT", BATCH_SIZE, "STREAMS", ORDERS, ">"));
        loop {
            let batch = read.query_async(&mut connection).await;
            if matches!(batch, Ok(Value::Nil)) || sender.send(batch).await.is_err() {
                break;
            }
        }
    });
    batches
}

struct StreamEntry {
    id: Vec<u8>,
    payload: Vec<u8>,
}

/// Parses `[[stream, [[id, [field, payload, ..]], ..]]]` manually, because the redis crate's reply type builds a map
/// for each entry.
fn parse_entries(reply: Value) -> Result<Vec<StreamEntry>> {
    fn parse_array(value: Option<Value>) -> Result<std::vec::IntoIter<Value>> {
        let Some(Value::Array(items)) = value else { bail!("expected an array, not {value:?}") };
        Ok(items.into_iter())
    }
    fn parse_bytes(value: Option<Value>) -> Result<Vec<u8>> {
        let Some(Value::BulkString(bytes)) = value else { bail!("expected a string, not {value:?}") };
        Ok(bytes)
    }
    let mut stream = parse_array(parse_array(Some(reply))?.next())?;
    parse_array(stream.nth(1))?
        .map(|entry| {
            let mut entry = parse_array(Some(entry))?;
            Ok(StreamEntry {
                id: parse_bytes(entry.next())?,
                payload: parse_bytes(parse_array(entry.next())?.nth(1))?,
            })
        })
        .collect()
}

/// Writes records as XADD commands.
struct PipelineSink<'a> {
    pipeline: Pipeline,
    encoder: &'a mut Encoder,
    payload_field: &'a str,
}

impl Sink for PipelineSink<'_> {
    fn write_record(&mut self, topic: &'static str, message: &impl Serialize) -> Result<()> {
        let (id, payload) = self.encoder.encode(message)?;
        self.pipeline.cmd("XADD").arg((topic, "*", self.payload_field, payload, "id", id));
        Ok(())
    }
}

/// Writes records as arguments of `COMMIT_SCRIPT`.
struct ScriptSink<'a> {
    command: Cmd,
    encoder: &'a mut Encoder,
}

impl Sink for ScriptSink<'_> {
    fn write_record(&mut self, topic: &'static str, message: &impl Serialize) -> Result<()> {
        let (id, payload) = self.encoder.encode(message)?;
        self.command.arg((topic, id, payload));
        Ok(())
    }
}

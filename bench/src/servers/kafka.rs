//! A plain Kafka client.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tokio::task::spawn_blocking;

use crate::benchmark_run::BenchmarkRun;
use crate::names::{NAME_MARKER, ORDERS, get_group_name};
use crate::verifier::{ResultVerifier, run_and_verify};

pub const PARTITIONS: i32 = 8;
pub const TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub fn get_url() -> Result<String> {
    super::get_env_url("CONSIGNOR_KAFKA_URL")
}

pub fn get_address() -> Result<String> {
    Ok(get_url()?.trim_start_matches("kafka://").to_owned())
}

pub fn create_config(settings: &[(&str, &str)]) -> Result<ClientConfig> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", get_address()?);
    for &(key, value) in settings {
        config.set(key, value);
    }
    Ok(config)
}

pub async fn run_with_server(benchmark: BenchmarkRun, work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut server = Server {
        admin: create_config(&[])?.create()?,
        // With read_committed, a query backs off at an open transaction, which would delay stopping the timer.
        // Offsets in an open transaction are invisible at both isolation levels.
        offset_reader: Arc::new(create_consumer("read_uncommitted")?),
        order_count: benchmark.messages,
    };
    server.delete_all().await?;
    server
        .create_topics(&HashSet::from_iter(
            benchmark.workload.get_output_topics().iter().copied().chain([ORDERS]),
        ))
        .await?;
    // Discovers the group coordinator before the timer starts.
    server.is_fully_acked().await?;
    let result = run_and_verify(benchmark, &mut server, work).await;
    result.and(server.delete_all().await)
}

/// The consumer never subscribes, so it reads the group's offsets without joining the group.
fn create_consumer(isolation: &str) -> Result<BaseConsumer> {
    let settings = [
        ("group.id", get_group_name()),
        ("isolation.level", isolation),
        ("enable.auto.commit", "false"),
        ("enable.partition.eof", "true"),
        ("fetch.queue.backoff.ms", "5"),
        ("fetch.wait.max.ms", "10"),
    ];
    Ok(create_config(&settings)?.create()?)
}

fn list_partitions(topic: &str) -> TopicPartitionList {
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition_range(topic, 0, PARTITIONS - 1);
    partitions
}

/// The sum of the partitions' end offsets, at the isolation level of `consumer`.
fn sum_end_offsets(topic: &str, consumer: &BaseConsumer) -> Result<i64> {
    (0..PARTITIONS).map(|partition| Ok(consumer.fetch_watermarks(topic, partition, TIMEOUT)?.1)).sum()
}

struct Server {
    admin: AdminClient<DefaultClientContext>,
    offset_reader: Arc<BaseConsumer>,
    order_count: usize,
}

impl Server {
    fn list_benchmark_topics(&self) -> Result<Vec<String>> {
        let metadata = self.admin.inner().fetch_metadata(None, TIMEOUT)?;
        let names = metadata.topics().iter().map(|topic| topic.name());
        Ok(names.filter(|name| name.contains(NAME_MARKER)).map(str::to_owned).collect())
    }

    async fn delete_all(&self) -> Result<()> {
        let topics = self.list_benchmark_topics()?;
        if !topics.is_empty() {
            let names: Vec<&str> = topics.iter().map(String::as_str).collect();
            self.admin.delete_topics(&names, &AdminOptions::new()).await?;
        }
        while !self.list_benchmark_topics()?.is_empty() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn create_topics(&self, names: &HashSet<&str>) -> Result<()> {
        let topics: Vec<_> =
            names.iter().map(|name| NewTopic::new(name, PARTITIONS, TopicReplication::Fixed(1))).collect();
        for result in self.admin.create_topics(&topics, &AdminOptions::new()).await? {
            if let Err((name, code)) = result {
                bail!("cannot create {name}: {code}");
            }
        }
        // Waits for every partition to have a leader, because an implementation would otherwise back off.
        while !names.iter().all(|name| sum_end_offsets(name, &self.offset_reader).is_ok()) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}

impl ResultVerifier for Server {
    async fn is_fully_acked(&mut self) -> Result<bool> {
        let offset_reader = Arc::clone(&self.offset_reader);
        let offsets =
            spawn_blocking(move || offset_reader.committed_offsets(list_partitions(ORDERS), TIMEOUT))
                .await??;
        // The topic is new and has no transaction markers, so the offsets equal order counts.
        let acked_count: i64 = offsets
            .elements()
            .iter()
            .filter_map(|partition| partition.offset().to_raw())
            .map(|offset| offset.max(0))
            .sum();
        Ok(acked_count as usize >= self.order_count)
    }

    async fn count_records(&mut self, topic: &str) -> Result<usize> {
        let reader = create_consumer("read_committed")?;
        // A commit returns before its markers are written, and until then a read_committed reader misses its records.
        while sum_end_offsets(topic, &reader)? < sum_end_offsets(topic, &self.offset_reader)? {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let mut partitions = list_partitions(topic);
        partitions.set_all_offsets(Offset::Offset(0))?;
        reader.assign(&partitions)?;

        let mut record_count = 0;
        let mut finished_partitions = HashSet::new();
        while finished_partitions.len() < partitions.count() {
            match reader.poll(TIMEOUT).with_context(|| format!("timed out reading {topic}"))? {
                Ok(_) => record_count += 1,
                Err(KafkaError::PartitionEOF(partition)) => _ = finished_partitions.insert(partition),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(record_count)
    }
}

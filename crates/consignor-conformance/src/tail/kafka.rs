//! Reads a Kafka topic as a `read_committed` consumer outside any group.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use consignor_transport::async_trait;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::message::{Header, Headers};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use super::{BoxError, Tail};
use crate::judge::RawMessage;

const MAX_BATCH_SIZE: usize = 5000;
/// With a zero timeout, `poll` would return `None` at the first log event.
const POLL_TIMEOUT: Duration = Duration::from_millis(1);
/// A client can lose all broker connections without reporting an error, so it is replaced after this long without an
/// event.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);
const METADATA_TIMEOUT: Duration = Duration::from_secs(30);

/// Creates the base configuration of an independent client of `servers`.
pub fn create_config(servers: &str) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", servers.trim_start_matches("kafka://"));
    config.set("reconnect.backoff.ms", "20").set("reconnect.backoff.max.ms", "500");
    config.set("retry.backoff.ms", "20");
    config
}

/// Creates a consumer that commits no offsets, and lists the partitions of `topic` at `Offset::Beginning`. Blocking.
pub fn create_consumer(
    servers: &str,
    topic: &str,
    group: &str,
) -> KafkaResult<(BaseConsumer, TopicPartitionList)> {
    let mut config = create_config(servers);
    config.set("group.id", group).set("enable.auto.commit", "false");
    config.set("isolation.level", "read_committed").set("enable.partition.eof", "true");
    config.set("fetch.wait.max.ms", "50").set("fetch.queue.backoff.ms", "10");
    config.set("auto.offset.reset", "earliest").set("topic.metadata.refresh.interval.ms", "2000");
    let consumer: BaseConsumer = config.create()?;
    let mut partitions = TopicPartitionList::new();
    let metadata = consumer.fetch_metadata(Some(topic), METADATA_TIMEOUT)?;
    for partition in metadata.topics().iter().flat_map(|topic| topic.partitions()) {
        partitions.add_partition_offset(topic, partition.id(), Offset::Beginning)?;
    }
    Ok((consumer, partitions))
}

/// Reads all partitions of a topic.
pub struct TopicTail {
    servers: String,
    topic: String,
    consumer: Option<BaseConsumer>,
    /// The partitions whose end has not been reached.
    unfinished_partitions: HashSet<i32>,
    next_offsets: HashMap<i32, i64>,
    last_event_at: Instant,
}

impl TopicTail {
    /// Creates a reader at the start of the topic.
    pub fn new(servers: &str, topic: &str) -> Self {
        Self {
            servers: servers.into(),
            topic: topic.into(),
            consumer: None,
            unfinished_partitions: HashSet::new(),
            next_offsets: HashMap::new(),
            last_event_at: Instant::now(),
        }
    }

    async fn connect(&mut self) -> Result<BaseConsumer, BoxError> {
        let servers = self.servers.clone();
        let topic = self.topic.clone();
        let (consumer, mut partitions) =
            tokio::task::spawn_blocking(move || create_consumer(&servers, &topic, "judge")).await??;
        self.unfinished_partitions =
            partitions.elements().iter().map(|element| element.partition()).collect();
        if self.unfinished_partitions.is_empty() {
            return Err(format!("topic {} has no partitions", self.topic).into());
        }
        for (&partition, &offset) in &self.next_offsets {
            partitions.set_partition_offset(&self.topic, partition, Offset::Offset(offset))?;
        }
        consumer.assign(&partitions)?;
        self.last_event_at = Instant::now();
        Ok(consumer)
    }

    fn disconnect(&mut self) {
        // Dropping a consumer blocks, for a long time if the broker is unavailable.
        if let Some(consumer) = self.consumer.take() {
            std::thread::spawn(move || drop(consumer));
        }
    }

    fn poll_messages(&mut self) -> Vec<RawMessage> {
        let mut batch = Vec::new();
        while batch.len() < MAX_BATCH_SIZE
            && let Some(event) = self.consumer.as_ref().and_then(|consumer| consumer.poll(POLL_TIMEOUT))
        {
            match event {
                Ok(record) => {
                    self.unfinished_partitions.insert(record.partition());
                    self.next_offsets.insert(record.partition(), record.offset() + 1);
                    batch.push(decode_record(&record));
                }
                Err(KafkaError::PartitionEOF(partition)) => _ = self.unfinished_partitions.remove(&partition),
                // The client reconnects automatically.
                Err(_) => continue,
            }
            self.last_event_at = Instant::now();
        }
        batch
    }
}

#[async_trait]
impl Tail for TopicTail {
    async fn read(&mut self) -> Result<Vec<RawMessage>, BoxError> {
        loop {
            if self.consumer.is_none() {
                self.consumer = Some(self.connect().await?);
            }
            let batch = self.poll_messages();
            if self.last_event_at.elapsed() > IDLE_TIMEOUT {
                self.disconnect();
            }
            if !batch.is_empty() || self.unfinished_partitions.is_empty() {
                return Ok(batch);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

impl Drop for TopicTail {
    fn drop(&mut self) {
        self.disconnect();
    }
}

/// Decodes `record` according to the documented wire format.
pub fn decode_record(record: &impl Message) -> RawMessage {
    let mut message = RawMessage {
        key: record.key().map(Vec::from),
        payload: record.payload().map(Vec::from),
        ..RawMessage::default()
    };
    for Header { key, value } in record.headers().into_iter().flat_map(Headers::iter) {
        let value = value.unwrap_or_default();
        match key {
            "x-message-id" => message.id = Some(String::from_utf8_lossy(value).into()),
            _ => message.headers.push((key.to_owned(), value.to_vec())),
        }
    }
    message
}

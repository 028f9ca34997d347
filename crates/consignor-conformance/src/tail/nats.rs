//! Reads a NATS subject through an ephemeral consumer without acks.

use std::time::Duration;

use async_nats::{Client, Message, Subscriber};
use consignor_transport::async_trait;
use futures_util::StreamExt;
use serde_json::{Value, json};

use super::{BoxError, Tail, unescape};
use crate::judge::RawMessage;

const MAX_BATCH_SIZE: usize = 2000;
/// After this long without a response to a pull, the consumer is assumed to be lost.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads one subject of a JetStream stream.
pub struct SubjectTail {
    url: String,
    subject: String,
    next_sequence: u64,
    session: Option<ConsumerSession>,
}

struct ConsumerSession {
    client: Client,
    pull_subject: String,
    inbox: String,
    messages: Subscriber,
}

impl SubjectTail {
    /// Creates a reader at the start of the subject.
    pub fn new(url: &str, subject: &str) -> Self {
        Self { url: url.into(), subject: subject.into(), next_sequence: 1, session: None }
    }

    async fn connect(&self) -> Result<ConsumerSession, BoxError> {
        let client = async_nats::connect(&self.url).await?;
        let names = call_api(&client, "STREAM.NAMES", json!({ "subject": self.subject })).await?;
        let stream = names["streams"][0].as_str().ok_or("no stream captures the subject")?;
        let config = json!({
            "filter_subject": self.subject,
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self.next_sequence,
            "ack_policy": "none",
            "mem_storage": true,
            "inactive_threshold": 3 * IDLE_TIMEOUT.as_nanos() as u64,
        });
        let request = json!({ "stream_name": stream, "config": config });
        let consumer = call_api(&client, &format!("CONSUMER.CREATE.{stream}"), request).await?;
        let name = consumer["name"].as_str().ok_or("the consumer has no name")?;
        let pull_subject = format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}");
        let inbox = client.new_inbox();
        Ok(ConsumerSession { messages: client.subscribe(inbox.clone()).await?, client, pull_subject, inbox })
    }
}

/// Sends a JetStream API request, and fails if the response has an `error` field.
pub(crate) async fn call_api(client: &Client, path: &str, body: Value) -> Result<Value, BoxError> {
    let reply = client.request(format!("$JS.API.{path}"), body.to_string().into()).await?;
    let response: Value = serde_json::from_slice(&reply.payload)?;
    if response["error"].is_null() { Ok(response) } else { Err(format!("{path}: {response}").into()) }
}

impl ConsumerSession {
    async fn pull_batch(&mut self) -> Result<Vec<Message>, BoxError> {
        let count_connects = || self.client.statistics().connects.load(std::sync::atomic::Ordering::Relaxed);
        let request = json!({ "batch": MAX_BATCH_SIZE, "no_wait": true }).to_string();
        self.client.publish_with_reply(self.pull_subject.clone(), self.inbox.clone(), request.into()).await?;
        let mut batch = Vec::new();
        let mut last_message_at = tokio::time::Instant::now();
        while batch.len() < MAX_BATCH_SIZE {
            let next = tokio::time::timeout(Duration::from_millis(200), self.messages.next()).await;
            // Messages that were in flight during a connection loss are not redelivered to this consumer.
            if count_connects() > 1 || last_message_at.elapsed() > IDLE_TIMEOUT {
                return Err("the connection or the consumer was lost".into());
            }
            let Ok(message) = next else { continue };
            let message = message.ok_or("the subscription ended")?;
            match message.status.map(|status| status.as_u16()) {
                None => batch.push(message),
                // 404: there are no messages. 408: there are fewer than requested.
                Some(404 | 408) => break,
                Some(status) => return Err(format!("the pull failed with status {status}").into()),
            }
            last_message_at = tokio::time::Instant::now();
        }
        Ok(batch)
    }
}

#[async_trait]
impl Tail for SubjectTail {
    async fn read(&mut self) -> Result<Vec<RawMessage>, BoxError> {
        let mut session = match self.session.take() {
            Some(session) => session,
            None => self.connect().await?,
        };
        let batch = session.pull_batch().await?;
        let messages = batch.iter().map(decode_message).collect::<Result<_, _>>()?;
        if let Some(last) = batch.last() {
            self.next_sequence = parse_sequence(last).ok_or("a message has no sequence")? + 1;
        }
        self.session = Some(session);
        Ok(messages)
    }
}

/// The ack subject has nine tokens, or two more after `$JS.ACK` in its newer form.
fn parse_sequence(message: &Message) -> Option<u64> {
    let tokens: Vec<_> = message.reply.as_ref()?.split('.').collect();
    tokens.get(if tokens.len() == 9 { 5 } else { 7 })?.parse().ok()
}

fn decode_message(message: &Message) -> Result<RawMessage, BoxError> {
    let mut decoded = RawMessage::new(message.payload.clone());
    for (name, values) in message.headers.iter().flat_map(|headers| headers.iter()) {
        for value in values.iter().map(|value| value.as_str()) {
            match name.as_ref() {
                "Nats-Msg-Id" => {
                    let unprefixed =
                        value.strip_prefix(&*message.subject).and_then(|rest| rest.strip_prefix(' '));
                    decoded.id = Some(String::from_utf8(unescape(unprefixed.unwrap_or(value))?)?);
                }
                "x-message-key" => decoded.key = Some(unescape(value)?),
                "x-message-tombstone" => decoded.payload = None,
                "Nats-Batch-Id" | "Nats-Batch-Sequence" | "Nats-Batch-Commit" => {}
                name => decoded.headers.push((String::from_utf8(unescape(name)?)?, unescape(value)?)),
            }
        }
    }
    // The client's header map has no defined order.
    decoded.headers.sort_by(|(first, _), (second, _)| first.cmp(second));
    Ok(decoded)
}

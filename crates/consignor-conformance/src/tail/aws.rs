//! Reads an SNS topic by draining its only SQS queue. It connects only to an emulator on loopback.

use std::net::SocketAddr;

use aws_sdk_sqs::config::{BehaviorVersion, Credentials, Region};
use aws_sdk_sqs::types::{DeleteMessageBatchRequestEntry, Message};
use consignor_transport::async_trait;

use super::{BoxError, Tail, unescape};
use crate::judge::RawMessage;

/// Clients with dummy credentials.
#[derive(Clone)]
pub struct Clients {
    /// The emulator's address.
    pub host: SocketAddr,
    /// The SNS client.
    pub sns: aws_sdk_sns::Client,
    /// The SQS client.
    pub sqs: aws_sdk_sqs::Client,
}

impl Clients {
    /// Creates the clients for a URL that ends in `ip:port`.
    ///
    /// # Panics
    /// If that is not a loopback address.
    pub fn new(url: &str) -> Self {
        let host = url.rsplit(['@', '/']).next().and_then(|host| host.parse::<SocketAddr>().ok());
        let host =
            host.filter(|host| host.ip().is_loopback()).expect("the URL should end in a loopback ip:port");
        let mut regions = ["AWS_REGION", "AWS_DEFAULT_REGION"].into_iter().flat_map(std::env::var);
        let region = regions.find(|region| !region.is_empty()).unwrap_or("us-east-1".into());
        macro_rules! create_client {
            ($sdk:ident) => {{
                let config = $sdk::Config::builder()
                    .behavior_version(BehaviorVersion::latest())
                    .endpoint_url(format!("http://{host}"))
                    .region(Region::new(region.clone()))
                    .credentials_provider(Credentials::new("test", "test", None, None, "judge"));
                $sdk::Client::from_conf(config.build())
            }};
        }
        Self { host, sns: create_client!(aws_sdk_sns), sqs: create_client!(aws_sdk_sqs) }
    }

    /// Returns the names of the queues that are subscribed to the topic with the ARN `topic`.
    pub async fn list_queues(&self, topic: &str) -> Result<Vec<String>, BoxError> {
        let reply = self.sns.list_subscriptions_by_topic().topic_arn(topic).send().await?;
        let endpoints = reply.subscriptions().iter().filter_map(|subscription| subscription.endpoint());
        Ok(endpoints.filter_map(|arn| arn.rsplit(':').next()).map(String::from).collect())
    }

    /// Returns the URL of the queue called `name`.
    pub async fn get_queue_url(&self, name: &str) -> Result<String, BoxError> {
        Ok(self
            .sqs
            .get_queue_url()
            .queue_name(name)
            .send()
            .await?
            .queue_url
            .ok_or("GetQueueUrl returned no URL")?)
    }
}

/// Reads a topic that no group consumes. Reading deletes the messages.
pub struct QueueTail {
    clients: Clients,
    topic: String,
    queue_url: Option<String>,
}

impl QueueTail {
    /// Creates a reader of the topic with the ARN `topic`.
    pub fn new(clients: Clients, topic: &str) -> Self {
        Self { clients, topic: topic.into(), queue_url: None }
    }

    async fn receive_and_delete(&mut self) -> Result<Vec<Message>, BoxError> {
        if self.queue_url.is_none() {
            let [queue] = &self.clients.list_queues(&self.topic).await?[..] else {
                return Err(format!("{} must have exactly one subscribed queue", self.topic).into());
            };
            self.queue_url = Some(self.clients.get_queue_url(queue).await?);
        }
        let sqs = &self.clients.sqs;
        let url = &self.queue_url;
        let request = sqs.receive_message().set_queue_url(url.clone()).max_number_of_messages(10);
        let messages = request.message_attribute_names("All").send().await?.messages.unwrap_or_default();
        if !messages.is_empty() {
            let entries = messages.iter().enumerate().map(|(index, message)| {
                let entry = DeleteMessageBatchRequestEntry::builder().id(index.to_string());
                entry.set_receipt_handle(message.receipt_handle.clone()).build()
            });
            let request = sqs.delete_message_batch().set_queue_url(url.clone());
            let reply = request.set_entries(Some(entries.collect::<Result<_, _>>()?)).send().await?;
            if let Some(failed) = reply.failed.first() {
                return Err(format!("{failed:?}").into());
            }
        }
        Ok(messages)
    }
}

#[async_trait]
impl Tail for QueueTail {
    async fn read(&mut self) -> Result<Vec<RawMessage>, BoxError> {
        self.receive_and_delete().await?.iter().map(decode_message).collect()
    }
}

fn decode_message(message: &Message) -> Result<RawMessage, BoxError> {
    let body = message.body().filter(|body| *body != "consignor-b64-(none)");
    let mut decoded = RawMessage { payload: body.map(unescape).transpose()?, ..RawMessage::default() };
    for (name, value) in message.message_attributes().into_iter().flatten() {
        let value = match value.binary_value() {
            Some(bytes) => bytes.as_ref().into(),
            None => unescape(value.string_value().unwrap_or_default())?,
        };
        match name.as_str() {
            "x-message-id" => decoded.id = Some(String::from_utf8(value)?),
            "x-message-key" => decoded.key = Some(value),
            "x-message-headers" => {
                for (name, value) in serde_json::from_slice::<Vec<(String, String)>>(&value)? {
                    decoded.headers.push((String::from_utf8(unescape(&name)?)?, unescape(&value)?));
                }
            }
            _ => decoded.headers.push((name.clone(), value)),
        }
    }
    Ok(decoded)
}

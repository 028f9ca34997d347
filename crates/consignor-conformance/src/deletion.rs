//! Deletes a topic with an independent client, as an operator might by mistake. Each function takes the server's URL
//! and the topic's address, and returns once the deletion has taken effect.

#[allow(unused_imports, reason = "each broker is optional")]
use crate::tail::{self, BoxError};

/// Deletes an SNS topic with its subscriptions.
#[cfg(feature = "aws")]
pub async fn delete_sns_topic(url: &str, address: &str) -> Result<(), BoxError> {
    tail::aws::Clients::new(url).sns.delete_topic().topic_arn(address).send().await?;
    Ok(())
}

/// Deletes a Kafka topic.
#[cfg(feature = "kafka")]
pub async fn delete_kafka_topic(url: &str, address: &str) -> Result<(), BoxError> {
    use rdkafka::admin::{AdminClient, AdminOptions};

    let admin: AdminClient<_> = tail::kafka::create_config(url).create()?;
    let results = admin.delete_topics(&[address], &AdminOptions::new()).await?;
    results.into_iter().try_for_each(|result| result.map(drop).map_err(|(_, code)| code))?;
    // The controller has responded, but a broker keeps confirming records until it has applied the deletion.
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    Ok(())
}

/// Deletes the messages and the consumers of a NATS subject. The stream is kept, because it contains other topics.
#[cfg(feature = "nats")]
pub async fn delete_nats_subject(url: &str, address: &str) -> Result<(), BoxError> {
    use serde_json::json;
    use tail::nats::call_api;

    let client = async_nats::connect(url).await?;
    let names = call_api(&client, "STREAM.NAMES", json!({ "subject": address })).await?;
    let stream = names["streams"][0].as_str().ok_or("no stream captures the subject")?;
    call_api(&client, &format!("STREAM.PURGE.{stream}"), json!({ "filter": address })).await?;
    let list = call_api(&client, &format!("CONSUMER.LIST.{stream}"), json!({})).await?;
    let consumers = list["consumers"].as_array().into_iter().flatten();
    for consumer in consumers.filter(|consumer| consumer["config"]["filter_subject"] == address) {
        let name = consumer["name"].as_str().ok_or("the consumer has no name")?;
        client.request(format!("$JS.API.CONSUMER.DELETE.{stream}.{name}"), "".into()).await?;
    }
    Ok(())
}

/// Deletes a RabbitMQ exchange with its bindings.
#[cfg(feature = "rabbitmq")]
pub async fn delete_rabbitmq_exchange(url: &str, address: &str) -> Result<(), BoxError> {
    let connection = lapin::Connection::connect(url, lapin::ConnectionProperties::default()).await?;
    Ok(connection.create_channel().await?.exchange_delete(address.into(), Default::default()).await?)
}

/// Deletes a Redis stream with its groups.
#[cfg(feature = "redis")]
pub async fn delete_redis_stream(url: &str, address: &str) -> Result<(), BoxError> {
    Ok(redis::cmd("DEL").arg(address).exec_async(&mut tail::redis::connect(url).await?).await?)
}

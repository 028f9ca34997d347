//! Reads a Redis or Valkey stream with `XRANGE`.

use consignor_transport::async_trait;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, RedisResult};

use super::{BoxError, Tail};
use crate::judge::RawMessage;

const PAGE_SIZE: usize = 5000;

/// The fields of a stream entry.
pub type Fields = Vec<(String, Vec<u8>)>;

/// Opens a connection without the client's short default timeouts.
pub async fn connect(url: &str) -> RedisResult<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
    redis::Client::open(url)?.get_multiplexed_async_connection_with_config(&config).await
}

/// Reads one stream.
pub struct StreamTail {
    url: String,
    stream: String,
    /// The `start` argument of the next `XRANGE`.
    start: String,
    connection: Option<MultiplexedConnection>,
}

impl StreamTail {
    /// Creates a reader at the start of the stream.
    pub fn new(url: &str, stream: &str) -> Self {
        Self { url: url.into(), stream: stream.into(), start: "-".into(), connection: None }
    }
}

#[async_trait]
impl Tail for StreamTail {
    async fn read(&mut self) -> Result<Vec<RawMessage>, BoxError> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => connect(&self.url).await?,
        };
        let mut range = redis::cmd("XRANGE");
        range.arg(&self.stream).arg(&self.start).arg("+").arg("COUNT").arg(PAGE_SIZE);
        let entries: Vec<(String, Fields)> = range.query_async(&mut connection).await?;
        self.connection = Some(connection);
        if let Some((id, _)) = entries.last() {
            self.start = format!("({id}");
        }
        entries.into_iter().map(|(_, fields)| decode_entry(fields)).collect()
    }
}

fn decode_entry(fields: Fields) -> Result<RawMessage, BoxError> {
    let mut message = RawMessage::default();
    for (name, value) in fields {
        match name.as_str() {
            "payload" => message.payload = Some(value),
            "x-message-id" => message.id = Some(String::from_utf8(value)?),
            "x-message-key" => message.key = Some(value),
            ":payload" => message.headers.push(("payload".to_owned(), value)),
            _ => message.headers.push((name, value)),
        }
    }
    Ok(message)
}

//! Opening AMQP connections.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use async_rs::TokioRuntime;
use consignor_transport::{Error, Tls, connect_any};
use futures_util::TryFutureExt;
use lapin::tcp::RustlsConnector;
use lapin::uri::{AMQPScheme, AMQPUri};
use lapin::{AsyncTcpStream, Connection, ConnectionProperties};
use tokio::time::{Instant, timeout_at};
use tracing::dispatcher::{self, DefaultGuard, Dispatch};
use tracing::subscriber::NoSubscriber;

use super::socket::{FrameSocket, ReadGate, create_runtime};
use crate::config::endpoint::Endpoint;
use crate::error::{ACCESS_REFUSED, NOT_ALLOWED, get_reply_text};

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The maximum delay before a concurrent attempt on the next listed server starts. Each attempt uses a thread.
const MAX_ATTEMPT_DELAY: Duration = Duration::from_millis(500);
impl Endpoint {
    /// Opens a connection. `purpose` becomes part of the connection name that the server lists.
    pub(crate) async fn connect(&self, purpose: &str) -> Result<Connection, Error> {
        self.connect_with_gate(purpose, None).await
    }

    /// Opens a connection that reads deliveries only while `gate` is open.
    pub(crate) async fn connect_with_gate(
        &self,
        purpose: &str,
        gate: Option<Arc<ReadGate>>,
    ) -> Result<Connection, Error> {
        let servers = self.parse_servers()?;
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        let tls = if servers.iter().any(|server| server.scheme == AMQPScheme::AMQPS) {
            Some(RustlsConnector::from(self.tls.clone().unwrap_or_default().load_client_config().await?))
        } else {
            None
        };
        let attempt_delay = MAX_ATTEMPT_DELAY.min(CONNECT_TIMEOUT / 2 / servers.len() as u32);
        let attempt = |server| {
            connect_to_server(server, tls.clone(), gate.clone(), purpose)
                .map_err(|error| self.classify_connect_error(error))
        };
        let connecting = connect_any(servers.into_iter().map(attempt).collect(), attempt_delay);
        timeout_at(deadline, connecting).await.unwrap_or_else(|_| Err(self.create_timeout_error()))
    }

    pub(crate) fn create_timeout_error(&self) -> Error {
        Error::timeout(format!("connecting to RabbitMQ at {} timed out after {CONNECT_TIMEOUT:?}", self.url))
    }

    fn classify_connect_error(&self, error: lapin::Error) -> Error {
        let url = &self.url;
        let is_denied = get_reply_text(&error, ACCESS_REFUSED).is_some()
            || get_reply_text(&error, NOT_ALLOWED).is_some_and(|text| !text.contains("connection limit"));
        match Tls::classify_error(&error) {
            Some(fault) => fault.context(format_args!("cannot connect to RabbitMQ at {url}")),
            None if is_denied => Error::connection(format!(
                "RabbitMQ at {url} rejected the credentials; check the user, the password and the virtual host"
            ))
            .retryable(false)
            .caused_by(error),
            None => Error::connection(format!("cannot connect to RabbitMQ at {url}")).caused_by(error),
        }
    }
}

async fn connect_to_server(
    server: AMQPUri,
    tls: Option<RustlsConnector>,
    gate: Option<Arc<ReadGate>>,
    purpose: &str,
) -> lapin::Result<Connection> {
    let properties =
        ConnectionProperties::default().with_connection_name(format!("consignor: {purpose}").into());
    let runtime = TokioRuntime::tokio_current();
    // The client calls this on the connection's I/O thread.
    let connect = async move |server: AMQPUri, _| {
        disable_thread_logging();
        let host = server.authority.host;
        let port = server.authority.port;
        let mut stream =
            AsyncTcpStream::connect(&runtime, runtime.to_socket_addrs((host.clone(), port))).await?;
        // The client's own TLS setup would trust the system's roots in addition to a private CA, and would use rustls's
        // default crypto provider.
        if let Some(tls) = &tls {
            stream = stream.into_rustls(tls, &host).await?;
        }
        Ok(AsyncTcpStream::Plain(FrameSocket::new(stream, gate.clone())))
    };
    Connection::connector(server, create_runtime(), connect, properties).await
}

/// Disables logging on the current thread. The client logs an ERROR for each channel that the server closes, which is
/// also how AMQP reports that a queue does not exist yet. The adapter receives each such error as a value too.
fn disable_thread_logging() {
    thread_local!(static GUARD: OnceCell<DefaultGuard> = const { OnceCell::new() });
    // Setting any dispatcher would turn off `tracing`'s fallback to `log` in a process that has no subscriber.
    if !dispatcher::get_default(Dispatch::is::<NoSubscriber>) {
        let _ = GUARD.with(|guard| guard.set(dispatcher::set_default(&Dispatch::none())));
    }
}

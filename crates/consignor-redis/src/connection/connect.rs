//! Opening one connection. It never reconnects or resends, so each reply belongs to a request's only attempt.

use std::io;
use std::sync::Arc;

use consignor_transport::{Error, Tls};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, ErrorKind, RedisConnectionInfo, RedisError, Value};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

use super::reply_limit::{LimitedStream, ReplyLimit};
use crate::config::url::Node;

/// Aborts a task when it is dropped.
pub(crate) struct AbortOnDrop(pub(crate) AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(crate) struct Connection {
    pub(crate) node: Node,
    pub(crate) client: MultiplexedConnection,
    pub(crate) reply_limit: Arc<ReplyLimit>,
    _io_task: AbortOnDrop,
}

impl Connection {
    /// Connects and authenticates. The caller applies the timeout.
    pub(crate) async fn open(
        node: &Node,
        tls: Option<&Tls>,
        settings: &RedisConnectionInfo,
    ) -> Result<Self, Error> {
        let classify_io_error = |error: io::Error| match Tls::classify_error(&error) {
            Some(tls_error) => tls_error.context(format_args!("cannot connect to {node}")),
            None => classify_connect_error(node, error.into()),
        };
        match (node, tls) {
            (Node::Tcp(host, port), None) => {
                let stream = connect_tcp(host, *port).await.map_err(classify_io_error)?;
                Self::start_client(node, stream, settings).await
            }
            (Node::Tcp(host, port), Some(tls)) => {
                // The redis crate's own TLS would need a process-wide crypto provider.
                let connector = TlsConnector::from(Arc::new(tls.load_client_config().await?));
                let server_name = ServerName::try_from(host.clone()).map_err(|_| {
                    Error::invalid(format!("the host of {node} is not a valid TLS server name"))
                })?;
                let tcp = connect_tcp(host, *port).await.map_err(classify_io_error)?;
                let mut stream = connector.connect(server_name, tcp).await.map_err(classify_io_error)?;
                check_tls_accepted(&mut stream).await.map_err(classify_io_error)?;
                Self::start_client(node, stream, settings).await
            }
            #[cfg(unix)]
            (Node::Unix(path), None) => {
                let stream = tokio::net::UnixStream::connect(path).await.map_err(classify_io_error)?;
                Self::start_client(node, stream, settings).await
            }
            (Node::Unix(_), _) => Err(Error::invalid(format!(
                "the Unix socket {node} requires a Unix system, and does not support TLS"
            ))),
        }
    }

    async fn start_client(
        node: &Node,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        settings: &RedisConnectionInfo,
    ) -> Result<Self, Error> {
        // The client's queue is unbounded, because requests that wait for its capacity could enter it out of order.
        // Callers limit their in-flight requests.
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_pipeline_buffer_size(Semaphore::MAX_PERMITS);
        let reply_limit = Arc::new(ReplyLimit::new());
        let stream = LimitedStream { stream, limit: reply_limit.clone() };
        let result = MultiplexedConnection::new_with_config(settings, stream, config).await;
        let (client, driver) = result.map_err(|error| classify_connect_error(node, error))?;
        let _io_task = AbortOnDrop(tokio::spawn(driver).abort_handle());
        Ok(Self { node: node.clone(), client, reply_limit, _io_task })
    }

    /// Runs a discovery command. Returns `None` if an ACL rule denies it, or the server does not support it.
    pub(crate) async fn query_if_supported(&self, command: &Cmd) -> Result<Option<Value>, Error> {
        let is_unsupported = |error: &RedisError| {
            let text = error.to_string().to_lowercase();
            ["unknown command", "unknown subcommand", "support disabled"]
                .iter()
                .any(|part| text.contains(part))
        };
        match command.query_async(&mut self.client.clone()).await {
            Ok(reply) => Ok(Some(reply)),
            Err(error) if error.code() == Some("NOPERM") || is_unsupported(&error) => Ok(None),
            Err(error) => Err(classify_connect_error(&self.node, error)),
        }
    }
}

async fn connect_tcp(host: &str, port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

/// Under TLS 1.3, a server rejects a client certificate after the handshake, and the redis crate would report only a
/// failed write. This sends `PING`, ignores write errors, and reads the one-line reply or the TLS alert.
async fn check_tls_accepted(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
    _ = stream.write_all(b"*1\r\n$4\r\nPING\r\n").await;
    _ = stream.flush().await;
    while stream.read_u8().await? != b'\n' {}
    Ok(())
}

fn classify_connect_error(node: &Node, error: RedisError) -> Error {
    let text = error.to_string();
    if error.kind() == ErrorKind::AuthenticationFailed || error.code() == Some("NOAUTH") {
        // A server without the AUTH command quotes its arguments, so only the code is reported.
        let code = error.code().unwrap_or("ERR");
        Error::invalid(format!("authentication to {node} failed ({code}); check the user and password"))
    } else if text.contains("DB index is out of range") || text.contains("SELECT is not allowed") {
        Error::invalid(format!("{node} has no database with the number in the URL"))
    } else {
        Error::connection(format!("cannot connect to {node}")).caused_by(error)
    }
}

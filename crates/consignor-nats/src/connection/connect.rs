//! Opening a connection to one of the URL's servers.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_nats::rustls::ClientConfig;
use async_nats::{AuthError, ConnectError, ConnectErrorKind, ConnectOptions, ServerAddr};
use consignor_transport::support::{BrokerUrl, connect_any};
use consignor_transport::{Error, Tls};
use tokio::sync::watch;

use super::client::Connection;
use super::credentials::Credentials;
use super::state::{ConnectionEvents, ConnectionState, record_event};
use crate::config::Config;

/// The client closes a connection after three intervals without a `PONG`.
const PING_INTERVAL: Duration = Duration::from_secs(5);

/// Connects to all servers concurrently and keeps the first connection, so that an unavailable server adds no delay.
pub(super) async fn open_connection(config: &Config) -> Result<Connection, Error> {
    let servers = parse_servers(&config.url)?;
    let mut credentials = Credentials::from_url(&config.url);
    if let Some(path) = &config.credentials_file {
        credentials.load_file(path).await?;
    }
    let tls_config =
        match config.tls.clone().or_else(|| servers.iter().any(ServerAddr::tls_required).then(Tls::new)) {
            Some(tls) => Some(tls.load_client_config().await?),
            None => None,
        };
    let attempts =
        servers.into_iter().map(|server| connect_to_server(server, credentials.clone(), tls_config.clone()));
    connect_any(attempts.collect(), Duration::ZERO).await
}

/// Returns the servers' addresses without their userinfo, since the client logs the address that it connects to.
fn parse_servers(url: &BrokerUrl) -> Result<Vec<ServerAddr>, Error> {
    let parse_server = |entry: BrokerUrl| {
        let parts = entry.split();
        let server: ServerAddr = format!("{}://{}", parts.scheme?, parts.host_list).parse().ok()?;
        (matches!(server.scheme(), "nats" | "tls") && !server.host().is_empty()).then_some(server)
    };
    let servers = url.split_list().map(parse_server).collect::<Option<_>>();
    servers
        .ok_or_else(|| Error::invalid("the URL must be nats://[user:password@]host[:port][,host[:port]...]"))
}

async fn connect_to_server(
    server: ServerAddr,
    credentials: Credentials,
    tls_config: Option<ClientConfig>,
) -> Result<Connection, Error> {
    // The client's reconnection cannot be disabled, and after reconnecting it would send its queued messages although
    // earlier ones were lost. The callback therefore authenticates only once, so that the one reconnect attempt fails.
    let has_authenticated = AtomicBool::new(false);
    let authenticate_once = move |nonce: Vec<u8>| {
        std::future::ready(if has_authenticated.swap(true, Ordering::Relaxed) {
            Err(AuthError::new("automatic reconnection is disabled"))
        } else {
            credentials.create_auth(&nonce)
        })
    };
    let (event_sender, event_receiver) = watch::channel(ConnectionEvents::default());
    let handle_event = move |event| {
        record_event(&event_sender, event);
        std::future::ready(())
    };
    let options = ConnectOptions::with_auth_callback(authenticate_once)
        .max_reconnects(1)
        .ignore_discovered_servers()
        .event_callback(handle_event)
        .ping_interval(PING_INTERVAL)
        .skip_subject_validation(true)
        .name("consignor");
    let is_tls_enabled = tls_config.is_some();
    let options = match tls_config {
        Some(tls_config) => options.tls_client_config(tls_config),
        // The client starts TLS if the server requires it. Its default configuration would panic in a program that
        // links several rustls providers.
        None => options.tls_optional().tls_client_config(Tls::client_config_without_roots()?),
    };
    let client =
        options.connect(server).await.map_err(|error| classify_connect_error(&error, is_tls_enabled))?;
    Ok(Connection::new(client, ConnectionState::new(event_receiver)))
}

fn classify_connect_error(error: &ConnectError, is_tls_enabled: bool) -> Error {
    let create_permanent_error = |message: &str| Error::connection(message).retryable(false);
    match (Tls::classify_error(error), error.kind()) {
        (Some(_), _) if !is_tls_enabled => {
            create_permanent_error("the server requires TLS; use `tls://` or `.tls(..)`")
        }
        (Some(tls_error), _) => tls_error,
        (None, ConnectErrorKind::AuthorizationViolation) => create_permanent_error(
            "the server rejected the credentials; check the user and password, or the credentials file",
        ),
        // Usually the server does not offer TLS. An interrupted handshake is reported as an I/O error instead.
        (None, ConnectErrorKind::Tls) => create_permanent_error(&error.to_string()),
        (None, ConnectErrorKind::TimedOut) => Error::timeout(error.to_string()),
        (None, _) => Error::connection(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_lists_servers() {
        let servers = parse_servers(&BrokerUrl::new("nats://app:p%40ss@a:1, b,nats://[::1]:3")).unwrap();
        let addresses: Vec<_> = servers.iter().map(|server| (server.host(), server.port())).collect();
        assert_eq!(addresses, [("a", 1), ("b", 4222), ("::1", 3)]);
        assert!(!servers.iter().any(ServerAddr::has_user_pass));
        for url in ["", "a:1", "nats://", "nats://a,", "ws://a", "nats://a:x"] {
            assert!(matches!(parse_servers(&BrokerUrl::new(url)), Err(Error::Invalid(_))), "{url}");
        }
    }
}

//! The server URL and the TLS settings.

use consignor_transport::support::BrokerUrl;
use consignor_transport::{Error, Tls};
use lapin::uri::AMQPUri;

/// Either peer closes the connection after two or three missed heartbeats.
const HEARTBEAT_SECONDS: u16 = 5;

#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) url: BrokerUrl,
    pub(crate) tls: Option<Tls>,
}

impl Endpoint {
    /// Returns one URI for each listed host. All other components of the URL are shared.
    pub(crate) fn parse_servers(&self) -> Result<Vec<AMQPUri>, Error> {
        // The parser's error is omitted, because it may quote part of a password.
        let create_malformed_error = || {
            Error::invalid(format!(
                "{:?} is not a RabbitMQ URL; expected amqp[s]://[user:password@]host[:port][,host[:port]...][/vhost]",
                self.url
            ))
        };
        let parts = self.url.split();
        let scheme = parts.scheme.ok_or_else(create_malformed_error)?;
        let scheme = if self.tls.is_some() && scheme.eq_ignore_ascii_case("amqp") { "amqps" } else { scheme };
        // A list of complete URLs, or a password with an unescaped slash, would be parsed as part of the virtual host.
        if parts.suffix.contains('@') || parts.host_list.ends_with(':') {
            return Err(create_malformed_error());
        }
        let servers = parts.hosts().map(str::trim).map(|host| {
            let uri =
                parts.format_host_url(scheme, host, parts.suffix).as_unredacted_str().parse::<AMQPUri>();
            let mut uri = uri.ok().filter(|_| !host.is_empty()).ok_or_else(create_malformed_error)?;
            uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
            if uri.vhost.is_empty() {
                uri.vhost.push('/');
            }
            Ok(uri)
        });
        servers.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listed_hosts_share_the_credentials_and_the_virtual_host() {
        let parse_servers = |url: &str, tls| Endpoint { url: BrokerUrl::new(url), tls }.parse_servers();
        let parsed = parse_servers("amqp://app:a,b@a:1, b,[::1]:3/shop", Some(Tls::new())).unwrap();
        let addresses =
            Vec::from_iter(parsed.iter().map(|server| (&*server.authority.host, server.authority.port)));
        assert_eq!(addresses, [("a", 1), ("b", 5671), ("::1", 3)]);
        assert!(
            parsed.iter().all(|server| server.vhost == "shop" && server.authority.userinfo.password == "a,b")
        );
        for url in ["", "a:1", "amqp://", "amqp://a,", "amqp://a,amqp://b", "amqp://app:1/2@a", "http://a"] {
            assert!(matches!(parse_servers(url, None), Err(Error::Invalid(_))), "{url}");
        }
    }
}

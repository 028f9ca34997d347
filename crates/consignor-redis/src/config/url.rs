//! Parsing a Redis URL.

use std::fmt;
use std::path::PathBuf;

use consignor_transport::support::BrokerUrl;
use redis::{ConnectionAddr, IntoConnectionInfo, ProtocolVersion, RedisConnectionInfo};

pub(crate) const URL_SYNTAX: &str = "redis[s]://[user:password@]host[:port][,host[:port]][/database], \
    redis[s]+sentinel://[user:password@]host:port[,host:port]/service[/database] or redis+unix:///path";

/// The address of one server.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Node {
    Tcp(String, u16),
    Unix(PathBuf),
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

pub(crate) struct RedisUrl {
    /// Never empty.
    pub(crate) seeds: Vec<Node>,
    /// The name under which the sentinels monitor the primary, if `seeds` are sentinels.
    pub(crate) sentinel_service: Option<String>,
    pub(crate) is_tls: bool,
    /// The credentials and the database number.
    pub(crate) settings: RedisConnectionInfo,
}

impl RedisUrl {
    /// Returns `None` instead of the redis crate's error, which can quote the password.
    pub(crate) fn parse(url: &BrokerUrl) -> Option<Self> {
        let parts = url.split();
        let scheme = parts.scheme?;
        let base_scheme = scheme.strip_suffix("+sentinel");
        let is_tls = match base_scheme.unwrap_or(scheme) {
            "redis" | "valkey" => false,
            "rediss" | "valkeys" => true,
            _ => {
                let (node @ Node::Unix(_), settings) = parse_single_host(url)? else { return None };
                return Some(Self { seeds: vec![node], sentinel_service: None, is_tls: false, settings });
            }
        };
        let mut suffix = parts.suffix;
        let mut sentinel_service = None;
        if base_scheme.is_some() {
            let path = suffix.strip_prefix('/')?;
            let service;
            (service, suffix) = path.split_at(path.find(['/', '?', '#']).unwrap_or(path.len()));
            if service.is_empty() {
                return None;
            }
            sentinel_service = Some(service.to_owned());
        }
        let servers =
            parts.hosts().map(|host| parse_single_host(&parts.format_host_url("redis", host, suffix)));
        let (seeds, mut settings): (Vec<_>, Vec<_>) = servers.collect::<Option<_>>()?;
        Some(Self { seeds, sentinel_service, is_tls, settings: settings.pop()? })
    }
}

fn parse_single_host(url: &BrokerUrl) -> Option<(Node, RedisConnectionInfo)> {
    let info = url.as_unredacted_str().into_connection_info().ok()?;
    let node = match info.addr() {
        ConnectionAddr::Tcp(host, port) => Node::Tcp(host.clone(), *port),
        ConnectionAddr::Unix(path) => Node::Unix(path.clone()),
        _ => return None,
    };
    // The adapter parses RESP2 replies, so it ignores the URL's `protocol` parameter.
    Some((node, info.redis_settings().clone().set_protocol(ProtocolVersion::RESP2)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_has_seeds_credentials_and_an_optional_service() {
        let parse = |text| RedisUrl::parse(&BrokerUrl::new(text));
        let url = parse("rediss+sentinel://app:p%40ss,@a:1,[::1]:2/shop/3").unwrap();
        assert_eq!(url.seeds, [Node::Tcp("a".into(), 1), Node::Tcp("::1".into(), 2)]);
        assert_eq!((url.sentinel_service.as_deref(), url.is_tls, url.settings.db()), (Some("shop"), true, 3));
        assert_eq!((url.settings.username(), url.settings.password()), (Some("app"), Some("p@ss,")));
        assert_eq!(parse("redis://a").unwrap().seeds, [Node::Tcp("a".into(), 6379)]);
        for invalid in ["", "a:1", "http://a", "redis://a,", "redis://a/x", "redis+sentinel://a:1/"] {
            assert!(parse(invalid).is_none(), "{invalid}");
        }
    }
}

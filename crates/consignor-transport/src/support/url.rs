//! Broker URLs: splitting them into components, and printing them without their secrets.

use std::fmt;
use std::net::Ipv6Addr;

use percent_encoding::percent_decode_str;

/// A broker's URL, which may contain credentials. `Display` and `Debug` print it through [`redact_url`].
///
/// A broker's constructor cannot fail, so the text is not validated here. A general URL parser does not apply,
/// because the authority may be a list of hosts.
///
/// ```
/// # use consignor_transport::support::BrokerUrl;
/// let url = BrokerUrl::new("amqp://app:p%40ss@a:5672,b/shop");
/// assert_eq!(url.to_string(), "amqp://***@a:5672,b/shop");
///
/// let parts = url.split();
/// assert_eq!((parts.scheme, parts.suffix), (Some("amqp"), "/shop"));
/// assert_eq!(Vec::from_iter(parts.hosts()), ["a:5672", "b"]);
/// assert_eq!(parts.decode_credentials(), Some(("app".into(), Some("p@ss".into()))));
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct BrokerUrl(String);

/// The components of `[scheme://][userinfo@]host_list[suffix]`, still percent-encoded.
///
/// In a malformed URL any component may contain part of a password, so error messages quote the [`BrokerUrl`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct UrlParts<'a> {
    /// The text before `://`.
    pub scheme: Option<&'a str>,
    /// `user[:password]`.
    pub userinfo: Option<&'a str>,
    /// `host[:port][,host[:port]...]`.
    pub host_list: &'a str,
    /// The path, query and fragment. It is empty, or starts with `/`, `?` or `#`.
    pub suffix: &'a str,
}

impl BrokerUrl {
    /// Wraps `url` unchanged.
    pub fn new(url: impl Into<String>) -> Self {
        Self(url.into())
    }

    /// The full text, credentials included. It must not reach a log or an error message.
    pub fn as_unredacted_str(&self) -> &str {
        &self.0
    }

    /// Splits the URL as RFC 3986 does: the authority ends at the first `/`, `?` or `#`, so the suffix may contain `@`.
    pub fn split(&self) -> UrlParts<'_> {
        self.split_with(|text| split_suffix(text).0.rfind('@'))
    }

    /// Splits the URL so that the userinfo ends at its last `@`. A password may then contain an unescaped `/`, `?`
    /// or `#`, as AWS secret keys do, and the suffix cannot contain `@`.
    pub fn split_with_greedy_userinfo(&self) -> UrlParts<'_> {
        self.split_with(|text| text.rfind('@'))
    }

    /// Splits a comma-separated list in which each entry has its own userinfo. An entry without a scheme inherits the
    /// scheme of the list.
    pub fn split_list(&self) -> impl Iterator<Item = Self> {
        let scheme = self.split().scheme;
        self.0.split(',').map(str::trim).map(move |entry| match scheme {
            Some(scheme) if !entry.contains("://") => Self(format!("{scheme}://{entry}")),
            _ => Self::new(entry),
        })
    }

    fn split_with(&self, find_userinfo_end: impl FnOnce(&str) -> Option<usize>) -> UrlParts<'_> {
        let (scheme, rest) = self.0.split_once("://").map_or((None, &*self.0), |(s, rest)| (Some(s), rest));
        let (userinfo, rest) = match find_userinfo_end(rest) {
            Some(end) => (Some(&rest[..end]), &rest[end + 1..]),
            None => (None, rest),
        };
        let (host_list, suffix) = split_suffix(rest);
        UrlParts { scheme, userinfo, host_list, suffix }
    }
}

impl<'a> UrlParts<'a> {
    /// The entries of `host_list`, neither trimmed nor validated. There is at least one, which may be empty.
    pub fn hosts(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.host_list.split(',')
    }

    /// The percent-decoded user and password. Returns `None` if there is no userinfo, or if it is not UTF-8.
    pub fn decode_credentials(&self) -> Option<(String, Option<String>)> {
        let decode = |text| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
        match self.userinfo?.split_once(':') {
            Some((user, password)) => Some((decode(user)?, Some(decode(password)?))),
            None => Some((decode(self.userinfo?)?, None)),
        }
    }

    /// A single-host URL with this URL's userinfo, for a client library's own parser.
    pub fn format_host_url(&self, scheme: &str, host: &str, suffix: &str) -> BrokerUrl {
        BrokerUrl(match self.userinfo {
            Some(userinfo) => format!("{scheme}://{userinfo}@{host}{suffix}"),
            None => format!("{scheme}://{host}{suffix}"),
        })
    }
}

impl fmt::Display for BrokerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        redact_url(&self.0).fmt(f)
    }
}

impl fmt::Debug for BrokerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&redact_url(&self.0), f)
    }
}

fn split_suffix(text: &str) -> (&str, &str) {
    text.split_at(text.find(['/', '?', '#']).unwrap_or(text.len()))
}

/// Parses `host[:port]`, where `host` is a DNS name, an IPv4 address or a bracketed IPv6 address with an optional
/// zone. The returned host has no brackets.
pub fn parse_host(text: &str) -> Option<(&str, Option<u16>)> {
    let is_name =
        |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if let Ok(port) = port.parse() => (host, Some(port)),
        _ => (text, None),
    };
    let Some(ipv6) = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) else {
        return is_name(host).then_some((host, port));
    };
    let (address, zone) = ipv6.split_once('%').map_or((ipv6, None), |(address, zone)| (address, Some(zone)));
    (address.parse::<Ipv6Addr>().is_ok() && zone.is_none_or(is_name)).then_some((ipv6, port))
}

/// Replaces the userinfo and the query of `url`, which may contain secrets, with `***`. The URL may be malformed.
///
/// ```
/// # use consignor_transport::support::redact_url;
/// assert_eq!(redact_url("redis://app:p@ss/word@cache:6379/0"), "redis://***@cache:6379/0");
/// assert_eq!(redact_url("redis://cache?pass=secret"), "redis://cache?***");
/// assert_eq!(redact_url("redis://cache?pass=se@cret"), "redis://***");
/// assert_eq!(redact_url("redis://app:secret"), "redis://***");
/// assert_eq!(redact_url("kafka://a:9092,[::1]:9093"), "kafka://a:9092,[::1]:9093");
/// ```
pub fn redact_url(url: &str) -> String {
    let is_scheme = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
    let (scheme, rest) = match url.split_once("://") {
        Some((scheme, _)) if is_scheme(scheme) => url.split_at(scheme.len() + 3),
        _ => ("", url),
    };
    let (userinfo, rest) =
        rest.rsplit_once('@').map_or((None, rest), |(userinfo, rest)| (Some(userinfo), rest));
    let (location, query) = rest.split_once('?').map_or((rest, ""), |(location, _)| (location, "?***"));
    // Text after a colon that is not a port number may be the password of a userinfo that lacks its `@`.
    let has_invalid_port = location.split([',', '/']).any(|host| {
        let after_ipv6 = host.rsplit(']').next().unwrap_or(host);
        after_ipv6.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err())
    });
    if has_invalid_port || userinfo.is_some_and(|userinfo| userinfo.contains('?')) {
        return format!("{scheme}***");
    }
    format!("{scheme}{}{}{query}", userinfo.map_or("", |_| "***@"), location.escape_debug())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_components(parts: UrlParts<'_>) -> (Option<&str>, Option<&str>, &str, &str) {
        (parts.scheme, parts.userinfo, parts.host_list, parts.suffix)
    }

    #[test]
    fn the_split_modes_differ_in_an_at_sign_after_a_slash() {
        let url = BrokerUrl::new("http://key:a/b@c@host:1/");
        assert_eq!(get_components(url.split()), (Some("http"), None, "key:a", "/b@c@host:1/"));
        let expected = (Some("http"), Some("key:a/b@c"), "host:1", "/");
        assert_eq!(get_components(url.split_with_greedy_userinfo()), expected);
        assert_eq!(get_components(BrokerUrl::new("a:1,b:2").split()), (None, None, "a:1,b:2", ""));
    }

    #[test]
    fn all_hosts_share_the_userinfo() {
        let url = BrokerUrl::new("rediss://app:a,@b@one,two:2/3");
        let parts = url.split();
        let urls = parts.hosts().map(|host| parts.format_host_url("redis", host, parts.suffix).0);
        assert_eq!(Vec::from_iter(urls), ["redis://app:a,@b@one/3", "redis://app:a,@b@two:2/3"]);
    }

    #[test]
    fn list_entries_inherit_only_the_scheme() {
        let url = BrokerUrl::new("nats://token@a:1, b,tls://c");
        let entries = Vec::from_iter(url.split_list().map(|entry| entry.0));
        assert_eq!(entries, ["nats://token@a:1", "nats://b", "tls://c"]);
    }

    #[test]
    fn credentials_are_percent_decoded_as_utf8() {
        let decode = |url| BrokerUrl::new(url).split().decode_credentials();
        assert_eq!(decode("x://m%65:p@ss%2F:@a"), Some(("me".into(), Some("p@ss/:".into()))));
        assert_eq!(decode("x://token@a"), Some(("token".into(), None)));
        assert_eq!([decode("x://a"), decode("x://me:%ff@a")], [None, None]);
    }

    #[test]
    fn display_and_debug_omit_the_password() {
        let url = BrokerUrl::new("kafka://me:secret@a:1");
        assert_eq!(format!("{url} {url:?}"), r#"kafka://***@a:1 "kafka://***@a:1""#);
    }

    #[test]
    fn parse_host_accepts_names_and_ip_addresses() {
        assert_eq!(parse_host("a.example:9092"), Some(("a.example", Some(9092))));
        assert_eq!(parse_host("[::1]"), Some(("::1", None)));
        assert_eq!(parse_host("[fe80::1%eth0]:2"), Some(("fe80::1%eth0", Some(2))));
        for invalid in ["", ":1", "a:", "a:70000", "a b:1", "::1", "[a]:1", "a:1/path"] {
            assert_eq!(parse_host(invalid), None, "{invalid}");
        }
    }
}

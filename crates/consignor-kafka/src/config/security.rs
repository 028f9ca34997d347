//! The URL, credentials and TLS settings, as librdkafka properties.

use std::path::Path;

use consignor_transport::support::{BrokerUrl, parse_host};
use consignor_transport::{Error, Tls};
use rdkafka::ClientConfig;

pub(crate) const PLAIN: &str = "PLAIN";
pub(crate) const SCRAM_SHA_256: &str = "SCRAM-SHA-256";
pub(crate) const SCRAM_SHA_512: &str = "SCRAM-SHA-512";

#[derive(Clone)]
pub(crate) struct Credentials {
    pub(crate) mechanism: &'static str,
    pub(crate) user: String,
    pub(crate) password: String,
}

struct Url<'a> {
    servers: &'a str,
    is_tls: bool,
    credentials: Option<Credentials>,
}

/// Creates the connection properties. `credentials` and `tls` override those in `url`.
pub(crate) fn create_connection_config(
    url: &BrokerUrl,
    credentials: Option<&Credentials>,
    tls: Option<&Tls>,
) -> Result<ClientConfig, Error> {
    let url = parse_url(url).ok_or_else(|| {
        Error::invalid(format!(
            "`{}` is not a Kafka URL; expected kafka://host:port[,host:port], or in full \
             kafka[s]://user:password@host:port?sasl=plain|scram-sha-256|scram-sha-512",
            url
        ))
    })?;
    let credentials = credentials.or(url.credentials.as_ref());
    let is_tls = url.is_tls || tls.is_some();
    if !cfg!(feature = "tls")
        && (is_tls || credentials.is_some_and(|credentials| credentials.mechanism != PLAIN))
    {
        return Err(Error::invalid("TLS and SCRAM on Kafka need the `kafka-tls` feature of `consignor`"));
    }

    let mut client = ClientConfig::new();
    let protocol = match (credentials.is_some(), is_tls) {
        (false, false) => "plaintext",
        (false, true) => "ssl",
        (true, false) => "sasl_plaintext",
        (true, true) => "sasl_ssl",
    };
    client.set("bootstrap.servers", url.servers).set("security.protocol", protocol);
    if let Some(Credentials { mechanism, user, password }) = credentials {
        client.set("sasl.mechanism", *mechanism).set("sasl.username", user).set("sasl.password", password);
    }
    for (property, path) in tls.into_iter().flat_map(list_tls_files) {
        let create_path_error = || Error::invalid(format!("the path of the TLS file {path:?} is not UTF-8"));
        client.set(property, path.to_str().ok_or_else(create_path_error)?);
    }
    Ok(client)
}

/// Iterates over the files of `tls`, each with its librdkafka property.
pub(crate) fn list_tls_files(tls: &Tls) -> impl Iterator<Item = (&'static str, &Path)> {
    let client = tls.client.iter().flat_map(|(certificate, key)| {
        [("ssl.certificate.location", certificate.as_path()), ("ssl.key.location", key.as_path())]
    });
    tls.ca.iter().map(|ca| ("ssl.ca.location", ca.as_path())).chain(client)
}

fn parse_url(url: &BrokerUrl) -> Option<Url<'_>> {
    let parts = url.split_with_greedy_userinfo();
    let is_tls = match parts.scheme {
        None | Some("kafka") => false,
        Some("kafkas") => true,
        Some(_) => return None,
    };
    let credentials = match (parts.userinfo, parts.suffix.trim_start_matches('/')) {
        (None, "") => None,
        (_, query) => {
            let name = if query.is_empty() { PLAIN } else { query.strip_prefix("?sasl=")? };
            let mechanism = [PLAIN, SCRAM_SHA_256, SCRAM_SHA_512]
                .into_iter()
                .find(|mechanism| mechanism.eq_ignore_ascii_case(name))?;
            let (user, password) = parts.decode_credentials()?;
            Some(Credentials { mechanism, user, password: password? })
        }
    };
    let has_valid_hosts = parts.hosts().all(|host| matches!(parse_host(host), Some((_, Some(_)))));
    has_valid_hosts.then_some(Url { servers: parts.host_list, is_tls, credentials })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_a_list_of_hosts_with_ports() {
        assert_eq!(parse_url(&BrokerUrl::new("kafka://a:1,[::1]:2/")).unwrap().servers, "a:1,[::1]:2");
        assert_eq!(parse_url(&BrokerUrl::new("a.example:9092")).unwrap().servers, "a.example:9092");
        let invalid_credentials =
            ["kafka://secret@a:1", "kafka://me:secret@a:1?sasl=magic", "kafka://a:1?sasl=plain"];
        for url in
            ["", "kafka://", "a", "a:1,", "redis://a:1", "a:70000"].into_iter().chain(invalid_credentials)
        {
            let error = create_connection_config(&BrokerUrl::new(url), None, None).unwrap_err().to_string();
            assert!(error.contains("kafka://host:port") && !error.contains("secret"), "{error}");
        }
    }

    #[test]
    fn credentials_in_the_url_are_percent_decoded() {
        let url = BrokerUrl::new("kafkas://m%65:p@ss%2F:@a:1?sasl=scram-sha-512");
        let url = parse_url(&url).unwrap();
        let Credentials { mechanism, user, password } = url.credentials.unwrap();
        assert_eq!((url.is_tls, mechanism, &*user, &*password), (true, SCRAM_SHA_512, "me", "p@ss/:"));
    }

    #[test]
    #[cfg(not(feature = "tls"))]
    fn without_openssl_tls_and_scram_errors_name_the_feature() {
        assert!(create_connection_config(&BrokerUrl::new("kafka://me:secret@a:1"), None, None).is_ok());
        let cases =
            [("kafkas://a:1", None), ("a:1", Some(Tls::new())), ("me:x@a:1?sasl=scram-sha-256", None)];
        for (url, tls) in cases {
            assert!(
                create_connection_config(&BrokerUrl::new(url), None, tls.as_ref())
                    .unwrap_err()
                    .to_string()
                    .contains("`kafka-tls`")
            );
        }
    }
}

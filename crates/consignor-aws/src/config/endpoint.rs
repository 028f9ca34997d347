//! Converts a broker URL to the SDK's configuration.

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::SharedCredentialsProvider;
use consignor_transport::support::{BrokerUrl, UrlParts, parse_host};
use consignor_transport::{Error, redact_url};

#[derive(Clone)]
pub(crate) enum ConfigSource {
    Url(BrokerUrl),
    Config(Box<SdkConfig>),
}

#[derive(Debug, PartialEq)]
enum Endpoint {
    Aws { region: Option<String> },
    Custom { url: String, credentials: Option<(String, String)> },
}

impl ConfigSource {
    pub(crate) fn redacted(&self) -> String {
        match self {
            Self::Url(url) => url.to_string(),
            Self::Config(config) => describe_endpoint(config),
        }
    }

    /// An `http://` URL implies an emulator, since AWS endpoints use HTTPS.
    pub(crate) fn is_emulator(&self) -> bool {
        matches!(self, Self::Url(url) if url.split().scheme == Some("http"))
    }

    pub(crate) async fn load(&self) -> Result<SdkConfig, Error> {
        let config = match self {
            Self::Url(url) => parse_url(url).ok_or_else(|| create_url_error(url))?.load().await,
            Self::Config(config) => (**config).clone(),
        };
        match config.region() {
            Some(_) => Ok(config),
            None => Err(Error::invalid("no AWS region is configured; use `aws://REGION`, or set AWS_REGION")),
        }
    }
}

impl Endpoint {
    async fn load(self) -> SdkConfig {
        let create_loader = || aws_config::defaults(BehaviorVersion::latest());
        match self {
            Self::Aws { region: None } => create_loader().load().await,
            Self::Aws { region: Some(region) } => create_loader().region(Region::new(region)).load().await,
            Self::Custom { url, credentials: None } => {
                create_loader().endpoint_url(url).region(get_default_region()).load().await
            }
            // The provider chain is not built, so neither a profile nor instance metadata is read.
            Self::Custom { url, credentials: Some((key, secret)) } => {
                let credentials = Credentials::new(key, secret, None, None, "url");
                SdkConfig::builder()
                    .endpoint_url(url)
                    .region(get_default_region())
                    .credentials_provider(SharedCredentialsProvider::new(credentials))
                    .build()
            }
        }
    }
}

/// Returns the redacted endpoint URL or the region, for error messages.
pub(crate) fn describe_endpoint(config: &SdkConfig) -> String {
    let region = config.region().map_or("", Region::as_ref);
    config.endpoint_url().map_or_else(|| format!("aws://{region}"), redact_url)
}

fn get_default_region() -> Region {
    let read = |name| std::env::var(name).ok().filter(|region| !region.is_empty());
    Region::new(read("AWS_REGION").or_else(|| read("AWS_DEFAULT_REGION")).unwrap_or("us-east-1".into()))
}

fn create_url_error(url: &BrokerUrl) -> Error {
    Error::invalid(format!(
        "`{url}` is not an AWS URL; use `aws://`, `aws://REGION` or `http[s]://[KEY:SECRET@]host:port`"
    ))
}

fn parse_url(url: &BrokerUrl) -> Option<Endpoint> {
    let parts = url.split_with_greedy_userinfo();
    let host = parts.host_list;
    match (parts.scheme?, parts.suffix) {
        ("aws", "" | "/") if parts.userinfo.is_none() => {
            let is_region = host.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
            is_region.then(|| Endpoint::Aws { region: (!host.is_empty()).then(|| host.to_owned()) })
        }
        (scheme @ ("http" | "https"), "" | "/") if parse_host(host).is_some() => {
            let credentials = match parts.userinfo {
                Some(_) => Some(parse_credentials(&parts)?),
                None => None,
            };
            Some(Endpoint::Custom { url: format!("{scheme}://{host}"), credentials })
        }
        _ => None,
    }
}

/// Returns the access key id and the secret access key, if both consist of visible ASCII characters.
fn parse_credentials(parts: &UrlParts<'_>) -> Option<(String, String)> {
    let is_valid = |text: &String| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
    let (key, secret) = parts.decode_credentials()?;
    Some(key).filter(is_valid).zip(secret.filter(is_valid))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Option<Endpoint> {
        parse_url(&BrokerUrl::new(url))
    }

    #[test]
    fn every_url_form_is_parsed() {
        assert_eq!(parse("aws://"), Some(Endpoint::Aws { region: None }));
        assert_eq!(parse("aws://eu-west-1"), Some(Endpoint::Aws { region: Some("eu-west-1".into()) }));
        let url = "https://[::1]:4566".to_owned();
        assert_eq!(
            parse("https://[::1]:4566/"),
            Some(Endpoint::Custom { url: url.clone(), credentials: None })
        );
        let credentials = Some(("key".into(), "a/b+c@d".into()));
        assert_eq!(parse("https://key:a/b%2Bc@d@[::1]:4566"), Some(Endpoint::Custom { url, credentials }));
    }

    #[test]
    fn invalid_urls_are_rejected() {
        let others = ["", "eu-west-1", "aws://key:secret@eu-west-1", "sqs://h:1", "http://", "http://h:x"];
        for url in others.into_iter().chain(["http://key@h:1", "http://key:@h:1", "http://h:1/queue"]) {
            assert_eq!(parse(url), None, "{url}");
        }
    }
}

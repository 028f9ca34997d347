//! A broker that is selected at run time.

use std::path::PathBuf;

use consignor_transport::support::{BrokerUrl, impl_broker};
use consignor_transport::{BrokerCore, Error, Tls};

/// Any broker whose cargo feature is enabled, selected by a URL.
///
/// It always implements [`Transactions`](crate::Transactions) and [`AckInCommit`](crate::AckInCommit). An app that
/// needs a capability that the selected broker lacks fails at start-up.
///
/// Convert a configured broker with `From` to keep its own settings.
///
/// ```
/// # use consignor::prelude::*;
/// # #[derive(serde::Serialize, Topic)] #[topic("orders")] struct Order(u64);
/// # #[tokio::main] async fn main() -> Result<(), Error> {
/// let broker = AnyBroker::from_url("memory://")?;
/// broker.publisher().publish::<Order>(&Order(1)).await
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct AnyBroker {
    core: BrokerCore,
}

/// The connection settings that a URL cannot carry, for [`AnyBroker::from_url_with`].
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ConnectOptions {
    /// Enables TLS, as the broker's `.tls(..)` does. The memory broker ignores it.
    pub tls: Option<Tls>,
    /// A NATS `.creds` file. Other brokers ignore it.
    pub nats_credentials: Option<PathBuf>,
}

impl AnyBroker {
    /// The broker for `memory://`, or for a URL that a broker's manual page lists. This does no I/O.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the scheme is unknown, or its broker's cargo feature is disabled. The rest of the URL is
    /// checked on first use.
    pub fn from_url(url: &str) -> Result<Self, Error> {
        Self::from_url_with(url, &ConnectOptions::default())
    }

    /// [`from_url`](Self::from_url) with TLS files or NATS credentials.
    #[allow(unused_variables, unused_macros, reason = "every broker is optional")]
    pub fn from_url_with(url: &str, options: &ConnectOptions) -> Result<Self, Error> {
        let url = BrokerUrl::new(url.trim());
        let scheme = url.split().scheme.unwrap_or_default().to_ascii_lowercase();
        // The adapters expect a lowercase scheme.
        let url = format!("{scheme}{}", &url.as_unredacted_str()[scheme.len()..]);
        macro_rules! with_tls {
            ($broker:expr) => {
                Ok(options.tls.iter().fold($broker, |broker, tls| broker.tls(tls.clone())).into())
            };
        }
        match get_feature(&scheme)? {
            #[cfg(feature = "memory")]
            "memory" => Ok(crate::memory::MemoryBroker::new().into()),
            #[cfg(feature = "kafka")]
            "kafka" => with_tls!(crate::kafka::KafkaBroker::new(url)),
            #[cfg(feature = "rabbitmq")]
            "rabbitmq" => with_tls!(crate::rabbitmq::RabbitMqBroker::new(url)),
            #[cfg(feature = "nats")]
            "nats" => {
                let broker = crate::nats::NatsBroker::new(url);
                with_tls!(
                    options
                        .nats_credentials
                        .iter()
                        .fold(broker, |broker, file| broker.credentials_file(file))
                )
            }
            #[cfg(feature = "redis")]
            "redis" => with_tls!(crate::redis::RedisBroker::new(url)),
            #[cfg(feature = "aws")]
            "aws" => with_tls!(crate::aws::AwsBroker::new(url)),
            feature => Err(Error::invalid(format!(
                "this program was built without the cargo feature `{feature}`, which the URL's scheme requires; build it with \
                 `--features {feature}`"
            ))),
        }
    }
}

/// Returns the cargo feature for `scheme`. The error does not quote the scheme, which in a malformed URL may contain a password.
fn get_feature(scheme: &str) -> Result<&'static str, Error> {
    match scheme.split('+').next().unwrap_or_default() {
        "memory" => Ok("memory"),
        "kafka" | "kafkas" => Ok("kafka"),
        "amqp" | "amqps" => Ok("rabbitmq"),
        "nats" | "tls" => Ok("nats"),
        "redis" | "rediss" | "valkey" | "valkeys" => Ok("redis"),
        "aws" | "http" | "https" => Ok("aws"),
        _ => Err(Error::invalid(
            "the broker's URL must start with kafka://, amqp://, nats://, redis://, aws:// or memory://",
        )),
    }
}

impl_broker!(AnyBroker: Transactions, AckInCommit);

macro_rules! impl_from {
    ($($feature:literal $broker:ty,)*) => {$(
        #[cfg(feature = $feature)]
        impl From<$broker> for AnyBroker {
            fn from(broker: $broker) -> Self {
                Self { core: consignor_transport::Broker::core(&broker).clone() }
            }
        }
    )*};
}

impl_from! {
    "memory" crate::memory::MemoryBroker,
    "kafka" crate::kafka::KafkaBroker,
    "rabbitmq" crate::rabbitmq::RabbitMqBroker,
    "nats" crate::nats::NatsBroker,
    "redis" crate::redis::RedisBroker,
    "aws" crate::aws::AwsBroker,
}

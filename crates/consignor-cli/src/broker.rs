//! Creating a broker from the connection options.

use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use consignor::ConnectOptions;
use consignor::prelude::*;

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Connection options")]
pub(crate) struct Options {
    /// kafka://, amqp://, nats://, redis:// or aws://, or another scheme in the broker's documentation
    #[arg(long, short, global = true, value_name = "URL", env = "CONSIGNOR_BROKER", hide_env_values = true)]
    broker: Option<String>,
    /// Use TLS, and trust the certificates in this PEM file
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Use TLS, and present this client certificate
    #[arg(long, global = true, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The client certificate's private key
    #[arg(long, global = true, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Authenticate to NATS with this .creds file
    #[arg(long, global = true, value_name = "FILE")]
    nats_credentials: Option<PathBuf>,
}

impl Options {
    pub(crate) fn create_broker(&self) -> Result<AnyBroker> {
        let url = self.broker.as_deref().map(str::trim).filter(|url| !url.is_empty());
        let url = url.context("no broker URL is set; pass --broker URL, or set CONSIGNOR_BROKER")?;
        let mut tls = Tls::new();
        tls.ca = self.tls_ca.clone();
        tls.client = self.tls_cert.clone().zip(self.tls_key.clone());
        let mut options = ConnectOptions::default();
        options.tls = (tls != Tls::new()).then_some(tls);
        options.nats_credentials = self.nats_credentials.clone();
        let broker = AnyBroker::from_url_with(url, &options)?;
        ensure!(
            broker.core().transport().system() != "memory",
            "a memory:// broker loses its messages when this process exits; pass a server's URL to --broker"
        );
        Ok(broker)
    }
}

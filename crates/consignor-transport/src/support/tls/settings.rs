//! TLS settings, common to all brokers.

use std::path::{Path, PathBuf};

use crate::error::Error;

/// Enables TLS, as the argument of a broker's `.tls(..)`. The server's certificate and host name are always verified,
/// against the system's root certificates or a private CA. Files are in PEM format, and are read when connecting.
///
/// ```
/// # use consignor_transport::Tls;
/// let tls = Tls::new().ca_file("/etc/broker/ca.pem").client_files("/etc/broker/app.pem", "/etc/broker/app.key");
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub struct Tls {
    /// The CA certificates to trust instead of the system's root certificates.
    pub ca: Option<PathBuf>,
    /// The client's certificate chain, and its private key.
    pub client: Option<(PathBuf, PathBuf)>,
}

impl Tls {
    /// Trusts the system's root certificates, and presents no client certificate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Trusts only the CA certificates in the file at `path`.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { ca: Some(path.into()), ..self }
    }

    /// Presents this certificate chain to the server, for mutual TLS.
    pub fn client_files(self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { client: Some((certificate.into(), key.into())), ..self }
    }

    /// For adapters: reads a certificate or key file. This does blocking I/O.
    pub fn read_file(path: &Path) -> Result<Vec<u8>, Error> {
        std::fs::read(path)
            .map_err(|cause| Error::invalid(format!("cannot read the TLS file {path:?}")).caused_by(cause))
    }
}

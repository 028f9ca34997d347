//! [`Tls`] for adapters whose client library uses rustls.

use std::error::Error as StdError;
use std::io;
use std::path::Path;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{AlertDescription as Alert, CertificateError, RootCertStore};

#[cfg(feature = "ring")]
use super::crypto_provider::create_crypto_provider;
use super::settings::Tls;
use crate::error::Error;

impl Tls {
    /// For adapters: reads the CA certificates in the file `ca`. This does blocking I/O.
    pub fn read_roots(ca: &Path) -> Result<RootCertStore, Error> {
        let mut roots = RootCertStore::empty();
        let added = read_certificates(ca)?.into_iter().try_for_each(|certificate| roots.add(certificate));
        added.map(|()| roots).map_err(|_| create_pem_error(ca, "certificate"))
    }

    /// For adapters: if the cause of a client library's `error` is a rejected TLS handshake, returns a non-retryable
    /// error that names the remedy.
    pub fn classify_error(error: &(dyn StdError + 'static)) -> Option<Error> {
        // The `source` of an I/O error skips the error that it wraps.
        let mut causes =
            std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
                Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
                None => error.source(),
            });
        let cause = causes.find_map(|cause| cause.downcast_ref::<rustls::Error>())?;
        let message = match cause {
            rustls::Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::BadSignature,
            ) => "no trusted CA has signed the server's certificate; see `Tls::ca_file`",
            rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            ) => "the server's certificate is not valid for its host name",
            rustls::Error::InvalidCertificate(_) => "the server's certificate is not valid",
            rustls::Error::AlertReceived(
                Alert::CertificateRequired
                | Alert::BadCertificate
                | Alert::UnknownCA
                | Alert::CertificateExpired
                | Alert::CertificateUnknown,
            ) => "the server requires a client certificate that it trusts; see `Tls::client_files`",
            rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType) => {
                "the server does not speak TLS on that port"
            }
            _ => return None,
        };
        Some(Error::connection(message).retryable(false).caused_by(cause.clone()))
    }
}

#[cfg(feature = "ring")]
impl Tls {
    /// For adapters: builds the rustls configuration of one connection. Each call reads the files again, so a renewed
    /// certificate needs no restart.
    pub async fn load_client_config(&self) -> Result<rustls::ClientConfig, Error> {
        let tls = self.clone();
        let config = tokio::task::spawn_blocking(move || tls.read_client_config()).await;
        config.map_err(|cause| Error::connection("cannot read the TLS files").caused_by(cause))?
    }

    /// For adapters: a rustls configuration that trusts no certificate, so that every handshake fails. It is for a
    /// client library that starts TLS whenever the server requires it, although the user has not enabled TLS.
    pub fn client_config_without_roots() -> Result<rustls::ClientConfig, Error> {
        Ok(create_config_builder(RootCertStore::empty())?.with_no_client_auth())
    }

    fn read_client_config(&self) -> Result<rustls::ClientConfig, Error> {
        let mut roots = RootCertStore::empty();
        match &self.ca {
            Some(ca) => roots = Self::read_roots(ca)?,
            None => _ = roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs),
        }
        let builder = create_config_builder(roots)?;
        let Some((chain_path, key_path)) = &self.client else { return Ok(builder.with_no_client_auth()) };
        // The parser's error is discarded, because it may quote the private key.
        let key = PemObject::from_pem_slice(&Self::read_file(key_path)?)
            .map_err(|_| create_pem_error(key_path, "private key"))?;
        builder.with_client_auth_cert(read_certificates(chain_path)?, key).map_err(|cause| {
            Error::invalid(format!(
                "the TLS certificate {chain_path:?} cannot be used with the key {key_path:?}"
            ))
            .caused_by(cause)
        })
    }
}

#[cfg(feature = "ring")]
fn create_config_builder(
    roots: RootCertStore,
) -> Result<rustls::ConfigBuilder<rustls::ClientConfig, rustls::client::WantsClientCert>, Error> {
    let builder = rustls::ClientConfig::builder_with_provider(create_crypto_provider())
        .with_safe_default_protocol_versions()
        .map_err(|cause| Error::invalid("rustls rejects its crypto provider").caused_by(cause))?;
    Ok(builder.with_root_certificates(roots))
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    match CertificateDer::pem_slice_iter(&Tls::read_file(path)?).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(create_pem_error(path, "certificate")),
    }
}

fn create_pem_error(path: &Path, expected_item: &str) -> Error {
    Error::invalid(format!("the TLS file {path:?} contains no {expected_item} in PEM format"))
}

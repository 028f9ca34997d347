//! TLS settings, and their translation to rustls.

#[cfg(feature = "ring")]
mod crypto_provider;
mod settings;
#[cfg(feature = "rustls")]
mod with_rustls;

#[cfg(feature = "ring")]
pub use self::crypto_provider::create_crypto_provider;
pub use self::settings::Tls;

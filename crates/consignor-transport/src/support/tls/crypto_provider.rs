//! The rustls crypto provider of all adapters that configure rustls themselves.
//!
//! rustls deprecates its ready-made *ring* provider because *ring* has no post-quantum key exchange. The default
//! provider, aws-lc-rs, has one, but adds a large C build to every application. This module therefore assembles a
//! provider from *ring*'s algorithms, and has no post-quantum key exchange either.

use std::sync::Arc;

use ring::rand::SystemRandom;
use rustls::SignatureScheme as Scheme;
use rustls::crypto::ring::{DEFAULT_CIPHER_SUITES, DEFAULT_KX_GROUPS, sign};
use rustls::crypto::{CryptoProvider, GetRandomFailed, KeyProvider, SecureRandom, WebPkiSupportedAlgorithms};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::SigningKey;
use webpki::ring as algorithm;
use zeroize::Zeroizing;

/// A provider backed by *ring*. Pass it explicitly to each rustls builder: rustls panics if it has to select a default
/// in a program that links several providers.
pub fn create_crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        cipher_suites: DEFAULT_CIPHER_SUITES.into(),
        kx_groups: DEFAULT_KX_GROUPS.into(),
        signature_verification_algorithms: SIGNATURE_ALGORITHMS,
        secure_random: &RingBackend,
        key_provider: &RingBackend,
    })
}

/// `all` verifies certificate chains. `mapping` verifies handshake signatures, and is in order of preference. TLS 1.3
/// uses only the first algorithm of a scheme; in TLS 1.2 an ECDSA scheme names the hash but not the curve.
static SIGNATURE_ALGORITHMS: WebPkiSupportedAlgorithms = WebPkiSupportedAlgorithms {
    all: &[
        algorithm::ED25519,
        algorithm::ECDSA_P256_SHA256,
        algorithm::ECDSA_P256_SHA384,
        algorithm::ECDSA_P384_SHA256,
        algorithm::ECDSA_P384_SHA384,
        algorithm::RSA_PKCS1_2048_8192_SHA256,
        algorithm::RSA_PKCS1_2048_8192_SHA256_ABSENT_PARAMS,
        algorithm::RSA_PKCS1_2048_8192_SHA384,
        algorithm::RSA_PKCS1_2048_8192_SHA384_ABSENT_PARAMS,
        algorithm::RSA_PKCS1_2048_8192_SHA512,
        algorithm::RSA_PKCS1_2048_8192_SHA512_ABSENT_PARAMS,
        algorithm::RSA_PSS_2048_8192_SHA256_LEGACY_KEY,
        algorithm::RSA_PSS_2048_8192_SHA384_LEGACY_KEY,
        algorithm::RSA_PSS_2048_8192_SHA512_LEGACY_KEY,
    ],
    mapping: &[
        (Scheme::ECDSA_NISTP384_SHA384, &[algorithm::ECDSA_P384_SHA384, algorithm::ECDSA_P256_SHA384]),
        (Scheme::ECDSA_NISTP256_SHA256, &[algorithm::ECDSA_P256_SHA256, algorithm::ECDSA_P384_SHA256]),
        (Scheme::ED25519, &[algorithm::ED25519]),
        (Scheme::RSA_PSS_SHA512, &[algorithm::RSA_PSS_2048_8192_SHA512_LEGACY_KEY]),
        (Scheme::RSA_PSS_SHA384, &[algorithm::RSA_PSS_2048_8192_SHA384_LEGACY_KEY]),
        (Scheme::RSA_PSS_SHA256, &[algorithm::RSA_PSS_2048_8192_SHA256_LEGACY_KEY]),
        (Scheme::RSA_PKCS1_SHA512, &[algorithm::RSA_PKCS1_2048_8192_SHA512]),
        (Scheme::RSA_PKCS1_SHA384, &[algorithm::RSA_PKCS1_2048_8192_SHA384]),
        (Scheme::RSA_PKCS1_SHA256, &[algorithm::RSA_PKCS1_2048_8192_SHA256]),
    ],
};

#[derive(Debug)]
struct RingBackend;

impl SecureRandom for RingBackend {
    fn fill(&self, output: &mut [u8]) -> Result<(), GetRandomFailed> {
        ring::rand::SecureRandom::fill(&SystemRandom::new(), output).or(Err(GetRandomFailed))
    }
}

impl KeyProvider for RingBackend {
    fn load_private_key(&self, key: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, rustls::Error> {
        let key = Zeroizing::new(key);
        sign::any_supported_type(&key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signature_algorithms_match_those_of_rustls() {
        #[expect(deprecated, reason = "it is the reference for this comparison")]
        let expected = rustls::crypto::ring::default_provider().signature_verification_algorithms;
        let describe = |algorithms: WebPkiSupportedAlgorithms| {
            let mut all = Vec::from_iter(algorithms.all.iter().map(|algorithm| format!("{algorithm:?}")));
            all.sort();
            (all, format!("{:?}", algorithms.mapping))
        };
        assert_eq!(describe(create_crypto_provider().signature_verification_algorithms), describe(expected));
    }
}

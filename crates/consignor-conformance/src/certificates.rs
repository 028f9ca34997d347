//! Temporary certificates for servers that a test starts with TLS.

use std::path::{Path, PathBuf};

use consignor_transport::Tls;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// PEM files in a temporary directory that is removed on drop. Keys are PKCS #8.
///
/// | File | Content |
/// |---|---|
/// | `ca.pem` | The CA that signed the server and client certificates. |
/// | `server.pem`, `server.key` | Valid only for `127.0.0.1`, so `localhost` fails host name verification. |
/// | `client.pem`, `client.key` | Has the common name `client`. |
/// | `other-ca.pem` | An unrelated CA. |
pub struct Certificates {
    directory: PathBuf,
}

impl Certificates {
    /// Generates new keys and certificates.
    pub fn generate() -> Self {
        let directory = std::env::temp_dir().join(format!("consignor-tls-{:016x}", fastrand::u64(..)));
        std::fs::create_dir(&directory).expect("failed to create the certificate directory");
        let certificates = Self { directory };
        let ca = generate_ca("ca");
        certificates.write_file("ca.pem", &ca.pem());
        certificates.write_file("other-ca.pem", &generate_ca("other-ca").pem());
        for name in ["server", "client"] {
            let mut params = create_params(name);
            let key = KeyPair::generate().expect("failed to generate a key");
            if name == "server" {
                params.subject_alt_names.push(rcgen::SanType::IpAddress([127, 0, 0, 1].into()));
            }
            params.use_authority_key_identifier_extension = true;
            certificates.write_file(
                &format!("{name}.pem"),
                &params.signed_by(&key, &ca).expect("failed to sign a certificate").pem(),
            );
            certificates.write_file(&format!("{name}.key"), &key.serialize_pem());
        }
        certificates
    }

    /// The temporary directory. A test may add its server's other files to it.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Returns the absolute path of `file`, as a string for a server's configuration.
    pub fn get_path(&self, file: &str) -> String {
        self.directory.join(file).display().to_string()
    }

    /// Creates client settings that trust `ca.pem` and present no certificate.
    pub fn create_server_auth_tls(&self) -> Tls {
        Tls::new().ca_file(self.get_path("ca.pem"))
    }

    /// Creates client settings that trust `ca.pem` and present `client.pem`.
    pub fn create_mutual_tls(&self) -> Tls {
        self.create_server_auth_tls().client_files(self.get_path("client.pem"), self.get_path("client.key"))
    }

    /// Creates client settings that trust only `other-ca.pem` and present `client.pem`.
    pub fn create_wrong_ca_tls(&self) -> Tls {
        self.create_mutual_tls().ca_file(self.get_path("other-ca.pem"))
    }

    fn write_file(&self, file: &str, pem: &str) {
        std::fs::write(self.directory.join(file), pem).expect("failed to write a PEM file");
    }
}

impl Drop for Certificates {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.directory);
    }
}

fn create_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn generate_ca(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = create_params(name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages.push(rcgen::KeyUsagePurpose::KeyCertSign);
    CertifiedIssuer::self_signed(params, KeyPair::generate().expect("failed to generate a key"))
        .expect("failed to sign the CA certificate")
}

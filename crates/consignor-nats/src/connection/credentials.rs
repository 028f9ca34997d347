//! The credentials from the URL and from a credentials file.

use std::path::Path;

use async_nats::{Auth, AuthError};
use consignor_transport::Error;
use consignor_transport::support::BrokerUrl;
use nkeys::KeyPair;

#[derive(Clone, Default)]
pub(super) struct Credentials {
    auth: Auth,
    key_pair: Option<KeyPair>,
}

impl Credentials {
    /// The first userinfo in the server list applies to all servers. A user without a password is a token.
    pub(super) fn from_url(url: &BrokerUrl) -> Self {
        let mut auth = Auth::default();
        let userinfo = url
            .split_list()
            .filter_map(|entry| entry.split().decode_credentials())
            .find(|(user, _)| !user.is_empty());
        match userinfo {
            Some((user, Some(password))) if !password.is_empty() => {
                auth.username = Some(user);
                auth.password = Some(password);
            }
            Some((token, _)) => auth.token = Some(token),
            None => {}
        }
        Self { auth, key_pair: None }
    }

    /// Adds the user NKey seed in the file at `path`, and the JWT if the file has one. Each is on a separate line, and
    /// all other lines are ignored.
    pub(super) async fn load_file(&mut self, path: &Path) -> Result<(), Error> {
        let create_error = |reason| Error::invalid(format!("credentials file {path:?} {reason}"));
        let text = tokio::fs::read_to_string(path)
            .await
            .map_err(|cause| create_error("cannot be read").caused_by(cause))?;
        let find_line = |prefix| text.lines().map(str::trim).find(|line| line.starts_with(prefix));
        let key_pair = find_line("SU").and_then(|seed| KeyPair::from_seed(seed).ok());
        let key_pair = key_pair.ok_or_else(|| create_error("contains no NKey seed of a user"))?;
        match find_line("eyJ") {
            Some(jwt) => self.auth.jwt = Some(jwt.into()),
            None => self.auth.nkey = Some(key_pair.public_key()),
        }
        self.key_pair = Some(key_pair);
        Ok(())
    }

    /// Returns the authentication fields of `CONNECT`, with the signature of the server's `nonce` if there is a seed.
    pub(super) fn create_auth(&self, nonce: &[u8]) -> Result<Auth, AuthError> {
        let mut auth = self.auth.clone();
        auth.signature = self
            .key_pair
            .as_ref()
            .map(|key_pair| key_pair.sign(nonce))
            .transpose()
            .map_err(AuthError::new)?;
        Ok(auth)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn userinfo_is_a_password_or_a_token() {
        let parse_auth = |url: &str| Credentials::from_url(&BrokerUrl::new(format!("nats://a,{url}"))).auth;
        assert_eq!(parse_auth("nats://app:p%40ss@b").password.as_deref(), Some("p@ss"));
        assert_eq!(parse_auth("nats://secret@b").token.as_deref(), Some("secret"));
    }
}

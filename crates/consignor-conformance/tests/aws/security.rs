//! Credentials and TLS, on the mock.

use std::sync::Arc;

use aws_sdk_sqs::config::{Credentials, SharedCredentialsProvider};
use consignor::aws::prelude::*;
use consignor_conformance::platform::assert_permanent_error;
use consignor_conformance::{Certificates, LogRecorder, Order, create_orders, run_test};
use consignor_transport::support::create_crypto_provider;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;

use crate::mock::Mock;

fn broker(url: &str) -> AwsBroker {
    AwsBroker::new(url).topology(Topology::Verify)
}

/// The chain reads the environment, so this test runs itself again in a child process for each source.
#[test]
fn the_provider_chain_reads_the_environment_and_a_profile() {
    const PORT: &str = "CONSIGNOR_CHAIN_MOCK_PORT";
    run_test(async {
        if let Ok(port) = std::env::var(PORT) {
            let broker = broker(&format!("http://127.0.0.1:{}", port.parse::<u16>().unwrap()));
            return broker.publisher().publish_batch::<Order>(&create_orders([0])).await.unwrap();
        }
        let home = Certificates::generate();
        let profile = "[shop]\naws_access_key_id = from-profile\naws_secret_access_key = dummy\n";
        std::fs::write(home.get_path("credentials"), profile).unwrap();
        for (key, variables) in [
            ("from-env", [("AWS_ACCESS_KEY_ID", "from-env"), ("AWS_SECRET_ACCESS_KEY", "dummy")]),
            (
                "from-profile",
                [("AWS_PROFILE", "shop"), ("AWS_SHARED_CREDENTIALS_FILE", &home.get_path("credentials"))],
            ),
        ] {
            let mock = Mock::start().await;
            let mut child = tokio::process::Command::new(std::env::current_exe().unwrap());
            child.args(["--exact", "security::the_provider_chain_reads_the_environment_and_a_profile"]);
            child
                .env_clear()
                .env("HOME", home.directory())
                .env("AWS_EC2_METADATA_DISABLED", "true")
                .envs(variables);
            let output =
                child.env(PORT, mock.host.port().to_string()).kill_on_drop(true).output().await.unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
            assert_eq!(mock.list_numbers("orders.fifo"), [0]);
            assert_eq!(Vec::from_iter(&mock.lock_state().keys), [key]);
        }
    });
}

#[test]
fn no_log_line_has_the_secret_key_or_the_session_token() {
    run_test(async {
        let mock = Mock::start().await;
        let logs = LogRecorder::start();
        let credentials = Credentials::new("test", "s3cr3t-key", Some("s3cr3t-token".into()), None, "test");
        let config =
            mock.config().into_builder().credentials_provider(SharedCredentialsProvider::new(credentials));
        for broker in [
            AwsBroker::from_config(&config.build()),
            broker(&format!("http://test:s3cr3t-url@{}", mock.host)),
        ] {
            broker.publisher().publish_batch::<Order>(&create_orders([0])).await.unwrap();
        }
        assert!(!logs.find(&["TRACE", "signing request"]).is_empty());
        assert_eq!(logs.find(&["s3cr3t"]), [""; 0]);
    });
}

/// Serves the mock over TLS, for as long as the test's runtime lives, and returns the port.
async fn start_tls_proxy(mock: &Mock, files: &Certificates) -> u16 {
    let chain = vec![PemObject::from_pem_file(files.get_path("server.pem")).unwrap()];
    let key = PemObject::from_pem_file(files.get_path("server.key")).unwrap();
    let config = ServerConfig::builder_with_provider(create_crypto_provider());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let acceptor = TlsAcceptor::from(Arc::new(config.with_single_cert(chain, key).unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let target = mock.host;
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let handshake = acceptor.accept(client);
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut handshake.await?, &mut TcpStream::connect(target).await?)
                    .await
            });
        }
    });
    port
}

#[test]
fn a_private_ca_is_trusted_and_each_tls_error_names_its_cause() {
    run_test(async {
        let mock = Mock::start().await;
        let files = Certificates::generate();
        let port = start_tls_proxy(&mock, &files).await;
        let create_tls_broker = |key, host| broker(&format!("https://{key}:hunter2@{host}:{port}"));
        let create_valid_broker = || create_tls_broker("test", "127.0.0.1");
        create_valid_broker()
            .tls(files.create_server_auth_tls())
            .publisher()
            .publish_batch::<Order>(&create_orders(0..3))
            .await
            .unwrap();

        let ca = |file| Tls::new().ca_file(files.get_path(file));
        for (broker, expected_text) in [
            (
                create_tls_broker("unknown", "127.0.0.1").tls(files.create_server_auth_tls()),
                "InvalidClientTokenId",
            ),
            (create_valid_broker(), "no trusted CA"),
            (create_valid_broker().tls(ca("other-ca.pem")), "no trusted CA"),
            (create_tls_broker("test", "localhost").tls(files.create_server_auth_tls()), "host name"),
            (create_valid_broker().tls(ca("client.key")), "contains no certificate"),
            (create_valid_broker().tls(files.create_mutual_tls()), "client certificate"),
            (
                broker(&format!("http://test:hunter2@{}", mock.host)).tls(files.create_server_auth_tls()),
                "`https://`",
            ),
        ] {
            assert_permanent_error(broker, expected_text).await;
        }
        assert_eq!(mock.list_numbers("orders.fifo"), [0, 1, 2]);
    });
}

//! TLS and authentication, each on a dedicated server.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use consignor::nats::prelude::*;
use consignor_conformance::platform::{assert_permanent_error, bind_unreachable_seeds};
use consignor_conformance::{Certificates, LogRecorder, Order, Recorder, create_orders, run_test};
use nkeys::KeyPair;
use serde_json::{Value, json};

use crate::server::TestServer;
use crate::support::create_shop_app;

/// Publishes an order and consumes it, which opens a second connection.
async fn assert_round_trip(broker: NatsBroker) {
    let broker = broker.rename(|topic| format!("shop.{topic}"));
    let seen = Recorder::default();
    let running = create_shop_app(&broker, &seen).start().await.unwrap();
    broker.publisher().publish_batch::<Order>(&create_orders([7])).await.unwrap();
    assert_eq!(seen.wait_for_count(1).await, [7]);
    running.shutdown().await.unwrap();
}

#[test]
#[ignore = "needs a NATS server"]
fn tls_accepts_valid_certificates_and_names_the_cause_of_each_failure() {
    run_test(async {
        let files = Certificates::generate();
        let [cert, key, ca] = ["server.pem", "server.key", "ca.pem"].map(|file| files.get_path(file));
        let format_tls_block = |extra_settings| {
            format!("tls {{ cert_file: {cert:?}, key_file: {key:?}, timeout: 20\n{extra_settings} }}\n")
        };
        let one_way = TestServer::start(
            &(format_tls_block(String::new()) + "authorization { user: app, password: hunter2 }"),
            "",
        )
        .await;
        let mutual = TestServer::start(&format_tls_block(format!("ca_file: {ca:?}, verify: true")), "").await;
        let plain = TestServer::start("", "").await;
        let create_broker =
            |server: &TestServer, prefix: &str| NatsBroker::new(server.url.replace("nats://", prefix));

        assert_round_trip(create_broker(&one_way, "tls://app:hunter2@").tls(files.create_server_auth_tls()))
            .await;
        assert_round_trip(create_broker(&mutual, "nats://").tls(files.create_mutual_tls())).await;

        let (_sockets, seeds) = bind_unreachable_seeds().await;
        let localhost_broker = NatsBroker::new(mutual.url.replace("127.0.0.1", "localhost"));
        let no_key = files
            .create_server_auth_tls()
            .client_files(files.get_path("client.pem"), files.get_path("ca.pem"));
        for (broker, expected) in [
            (
                create_broker(&one_way, &format!("tls://app:hunter3@{seeds},"))
                    .tls(files.create_server_auth_tls()),
                "password",
            ),
            (create_broker(&one_way, "nats://app:hunter2@"), "requires TLS"),
            (create_broker(&one_way, "tls://app:hunter2@"), "no trusted CA"),
            (create_broker(&mutual, "nats://").tls(files.create_wrong_ca_tls()), "no trusted CA"),
            (localhost_broker.tls(files.create_mutual_tls()), "host name"),
            (create_broker(&mutual, "nats://").tls(files.create_server_auth_tls()), "client certificate"),
            (create_broker(&mutual, "nats://").tls(no_key), "no private key"),
            (
                create_broker(&mutual, "nats://").tls(Tls::new().ca_file(files.get_path("missing.pem"))),
                "missing.pem",
            ),
            (create_broker(&plain, "tls://app:hunter2@"), "does not offer"),
        ] {
            assert_permanent_error(broker, expected).await;
        }
    });
}

fn create_jwt(subject: &KeyPair, issuer: &KeyPair, mut claims: Value) -> String {
    claims["version"] = 2.into();
    let header = json!({ "typ": "JWT", "alg": "ed25519-nkey" });
    let body = json!({ "iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "nats": claims });
    let signed = [header, body].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

/// Formats a `.creds` file as `nsc` does.
fn format_credentials(user: &KeyPair, account: &KeyPair) -> String {
    let jwt = create_jwt(user, account, json!({ "type": "user", "subs": -1, "data": -1, "payload": -1 }));
    format!(
        "-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n\
         -----BEGIN USER NKEY SEED-----\n{}\n------END USER NKEY SEED------\n",
        user.seed().unwrap()
    )
}

#[test]
#[ignore = "needs a NATS server"]
fn a_credentials_file_or_a_seed_authenticates() {
    run_test(async {
        let operator = KeyPair::new_operator();
        let user = KeyPair::new_user();
        let [system, shop, unknown_account] = [(); 3].map(|()| KeyPair::new_account());
        let limits = json!({ "subs": -1, "data": -1, "payload": -1, "conn": -1, "disk_storage": -1, "mem_storage": -1 });
        let operator_settings = format!(
            "operator: {:?}\nsystem_account: {}\nresolver: MEMORY\nresolver_preload {{\n{}: {:?}\n{}: {:?}\n}}",
            create_jwt(&operator, &operator, json!({ "type": "operator" })),
            system.public_key(),
            system.public_key(),
            create_jwt(&system, &operator, json!({ "type": "account" })),
            shop.public_key(),
            create_jwt(&shop, &operator, json!({ "type": "account", "limits": limits })),
        );
        let jwt_server = TestServer::start(&operator_settings, "").await;
        let nkey_server =
            TestServer::start(&format!("authorization {{ users: [{{ nkey: {} }}] }}", user.public_key()), "")
                .await;

        let directory = Certificates::generate();
        let create_broker_with_file = |server: &TestServer, text: &str| {
            std::fs::write(directory.get_path("app.creds"), text).unwrap();
            NatsBroker::new(&server.url).credentials_file(directory.get_path("app.creds"))
        };
        assert_round_trip(create_broker_with_file(&jwt_server, &format_credentials(&user, &shop))).await;
        assert_round_trip(create_broker_with_file(&nkey_server, &user.seed().unwrap())).await;
        assert_permanent_error(
            create_broker_with_file(&jwt_server, &format_credentials(&user, &unknown_account)),
            "rejected the credentials",
        )
        .await;
        assert_permanent_error(
            create_broker_with_file(&nkey_server, &KeyPair::new_user().seed().unwrap()),
            "rejected the credentials",
        )
        .await;
        assert_permanent_error(create_broker_with_file(&nkey_server, "SUhunter2"), "no NKey seed").await;
        assert_permanent_error(
            NatsBroker::new(&nkey_server.url).credentials_file(directory.get_path("missing")),
            "missing",
        )
        .await;
    });
}

#[test]
#[ignore = "needs a NATS server"]
fn no_password_or_token_reaches_the_log_at_any_level() {
    run_test(async {
        let logs = LogRecorder::start();
        let secret = format!("secret{:x}", fastrand::u64(..));
        for (settings, userinfo) in [
            (format!("user: app, password: {secret}"), format!("app:{secret}")),
            (format!("token: {secret}"), secret.clone()),
        ] {
            let mut server = TestServer::start(&format!("authorization {{ {settings} }}"), "").await;
            let broker = NatsBroker::new(server.url.replace("//", &format!("//{userinfo}@")));
            assert_round_trip(broker.clone()).await;
            assert_permanent_error(
                NatsBroker::new(server.url.replace("//", &format!("//{userinfo}x@"))),
                "rejected the credentials",
            )
            .await;
            server.kill();
            broker.publisher().publish_batch::<Order>(&create_orders([8])).await.unwrap_err();
        }
        assert!(!logs.find(&["TRACE", "write operation: CONNECT"]).is_empty());
        assert_eq!(logs.find(&[&secret]), [""; 0]);
    });
}

//! TLS, credentials and permissions. RabbitMQ starts slowly, so all tests share one dedicated server.

use consignor::rabbitmq::prelude::*;
use consignor_conformance::platform::{assert_permanent_error, bind_unreachable_seeds};
use consignor_conformance::{
    Certificates, LedgerSlot, LogRecorder, Order, Recorder, create_orders, find_free_port, post_order,
    wait_until,
};

use crate::judge::{AmqpJudge, create_table, to_long_string};
use crate::metadata::run_pika_at;
use crate::support::{TestContext, TestServer};

struct SecuredServer {
    judge: AmqpJudge,
    certificates: Certificates,
    /// The addresses of the TLS listeners. The second one requires a client certificate.
    server_tls_address: String,
    mutual_tls_address: String,
}

impl SecuredServer {
    /// The users may write to the exchange `erp` and read the queues `erp.orders` and `erp.stream`. Only `locking` may
    /// create anything, and `client` is the name in the client's certificate.
    async fn configure(judge: AmqpJudge) -> Self {
        let certificates = Certificates::generate();
        let [cert, key, ca] = ["server.pem", "server.key", "ca.pem"].map(|file| certificates.get_path(file));
        let listen = async |verify| {
            let port = find_free_port();
            let options =
                format!("[{{certfile, {cert:?}}}, {{keyfile, {key:?}}}, {{cacertfile, {ca:?}}}, {verify}]");
            let start =
                format!(r#"rabbit_networking:start_ssl_listener({{"127.0.0.1", {port}}}, {options}, 1)"#);
            assert_eq!(judge.eval(&format!("application:ensure_all_started(ssl), {start}")).await, "ok");
            format!("127.0.0.1:{port}")
        };
        let server_tls_address = listen("{verify, verify_none}").await;
        let mutual_tls_address = listen("{verify, verify_peer}, {fail_if_no_peer_cert, true}").await;
        let external = "application:set_env(rabbit, auth_mechanisms, ['PLAIN', 'EXTERNAL']), \
            application:set_env(rabbit, ssl_cert_login_from, common_name), \
            application:set_env(rabbit, ssl_options, [{verify, verify_peer}]), \
            rabbit_registry:register(auth_mechanism, <<\"EXTERNAL\">>, rabbit_auth_mechanism_ssl)";
        assert_eq!(judge.eval(external).await, "ok");
        for (user, configure) in [("app", "^$"), ("client", "^$"), ("locking", "~~lock$")] {
            let add = format!(
                r#"rabbit_auth_backend_internal:add_user(<<"{user}">>, <<"hunter2">>, <<"test">>),
                rabbit_auth_backend_internal:set_permissions(
                    <<"{user}">>, <<"/">>, <<"{configure}">>, <<"^erp$">>, <<"^erp.(orders|stream)$">>, <<"test">>)"#
            );
            assert_eq!(judge.eval(&add).await, "ok");
        }
        judge.add_binding("erp", "order.*", "erp.orders").await;
        judge.add_binding("erp", "dead", "erp.dead").await;
        Self { judge, certificates, server_tls_address, mutual_tls_address }
    }

    fn create_broker(&self, user: &str) -> RabbitMqBroker {
        create_shop_broker(&format!("amqps://{user}:hunter2@{}", self.server_tls_address))
            .tls(self.certificates.create_server_auth_tls())
    }
}

fn create_shop_broker(url: &str) -> RabbitMqBroker {
    let fixed = |key: &str| RoutingKey::Fixed(key.into());
    RabbitMqBroker::new(url)
        .topology(Topology::Verify)
        .existing_exchange("orders", "erp", RoutingKey::Header("route".into()))
        .existing_exchange("orders.dead-letters.shop", "erp", fixed("dead"))
        .existing_exchange("debits", "erp", fixed("debit"))
        .existing_exchange("credits", "erp", fixed("credit"))
        .existing_queue("orders", "shop", "erp.orders")
}

fn create_app(seen: &Recorder<String>) -> Consignor<Recorder<String>> {
    Consignor::new(AppInfo::new("shop", "0")).with_state(seen.clone())
}

#[subscriber(Order)]
async fn record_routing_key(_: &Order, State(seen): State<Recorder<String>>, ctx: &mut Context<'_>) {
    seen.push(ctx.messages()[0].headers().get_str("x-routing-key").unwrap_or_default().into());
}

async fn publish_with_route(broker: &RabbitMqBroker, route: &str) {
    broker.publisher().message(&create_orders([0])[0]).header("route", route).publish().await.unwrap();
}

pub(crate) async fn a_secured_server_accepts_valid_credentials_and_rejects_invalid_ones(
    context: TestContext,
) {
    let (_process, judge) = TestServer::start(&context.name).await;
    let server = SecuredServer::configure(judge).await;
    let logs = LogRecorder::start();
    valid_credentials_can_use_an_existing_exchange_and_queue(&server).await;
    keys_without_the_lock_permission_are_handled_with_a_warning(&server, &logs).await;
    a_stream_needs_the_permissions_for_its_offset(&server).await;
    a_keyed_topic_needs_its_lock(&server).await;
    invalid_configurations_fail_at_start_up(&server).await;
    invalid_credentials_fail_permanently(&server).await;

    assert!(!logs.find(&["TRACE", "lapin"]).is_empty(), "the client's log is not recorded");
    // Each password as text, and the first one as a `Debug` byte slice.
    for password in ["hunter2", "hunter3", "104, 117, 110, 116, 101, 114"] {
        assert_eq!(logs.find(&[password]), [""; 0]);
    }
}

async fn keys_without_the_lock_permission_are_handled_with_a_warning(
    server: &SecuredServer,
    logs: &LogRecorder,
) {
    #[derive(Topic)]
    #[topic("orders", message = Order)]
    struct OrdersByName;
    #[subscriber(OrdersByName)]
    async fn record_id(order: &Order, State(seen): State<Recorder<String>>) {
        seen.push(order.id.to_string());
    }
    let seen = Recorder::default();
    let app = create_app(&seen).with_broker(server.create_broker("app"), |b| b.include(record_id).build());
    let running = app.start().await.unwrap();
    publish_with_route(&server.create_broker("app"), "order.a").await;
    assert_eq!(seen.wait_for_count(1).await, ["0"]);
    running.shutdown().await.unwrap();
    assert_eq!(logs.find(&["WARN", "erp.orders~~lock", "configure permission"]).len(), 1);
}

async fn a_stream_needs_the_permissions_for_its_offset(server: &SecuredServer) {
    server
        .judge
        .add_queue("erp.stream", "erp", create_table([("x-queue-type", to_long_string("stream"))]))
        .await;
    let broker = server.create_broker("app").existing_queue("orders", "shop", "erp.stream");
    let app = create_app(&Recorder::default()).with_broker(broker, |b| b.include(record_routing_key).build());
    let error = app.start().await.unwrap_err();
    for expected_text in ["is a stream", "erp.stream~shop~~offset", "quorum queue"] {
        assert!(!error.is_retryable() && error.to_string().contains(expected_text), "{error:?}");
    }
}

async fn valid_credentials_can_use_an_existing_exchange_and_queue(server: &SecuredServer) {
    let with_certificate =
        |url: String| create_shop_broker(&url).tls(server.certificates.create_mutual_tls());
    publish_with_route(&server.create_broker("app"), "order.a").await;
    publish_with_route(
        &with_certificate(format!("amqp://app:hunter2@{}", server.mutual_tls_address)),
        "order.b",
    )
    .await;
    publish_with_route(
        &with_certificate(format!("amqps://{}?auth_mechanism=external", server.mutual_tls_address)),
        "order.c",
    )
    .await;
    // Neither its payload nor its properties parse.
    let script = r#"publish(b"?", "order.x", correlation_id=b"\xff")"#;
    run_pika_at(&server.judge.url, "erp", script).await;

    let seen = Recorder::default();
    let app = create_app(&seen)
        .with_broker(server.create_broker("app"), |b| b.include(record_routing_key.unordered()).build());
    let running = app.start().await.unwrap();
    assert_eq!(seen.wait_for_sorted(3).await, ["order.a", "order.b", "order.c"]);
    wait_until("the poison message is dead-lettered", async || {
        server.judge.count_ready("erp.dead").await == 1
    })
    .await;
    running.shutdown().await.unwrap();
    assert_eq!(server.judge.count_messages("erp.orders").await, Some(0));
}

async fn a_keyed_topic_needs_its_lock(server: &SecuredServer) {
    let seen = Recorder::default();
    let start = async |user| {
        create_app(&seen)
            .with_broker(server.create_broker(user), |b| b.include(record_routing_key).build())
            .start()
            .await
    };
    let error = start("app").await.unwrap_err();
    for expected_text in ["\"erp.orders~~lock\"", "configure permission", ".unordered()"] {
        assert!(!error.is_retryable() && error.to_string().contains(expected_text), "{error:?}");
    }
    let active = start("locking").await.unwrap();
    let standby = start("locking").await.unwrap();
    publish_with_route(&server.create_broker("app"), "order.a").await;
    seen.wait_for_count(1).await;
    active.shutdown().await.unwrap();
    publish_with_route(&server.create_broker("app"), "order.b").await;
    assert_eq!(seen.wait_for_count(2).await, ["order.a", "order.b"]);
    standby.shutdown().await.unwrap();
}

async fn invalid_configurations_fail_at_start_up(server: &SecuredServer) {
    let seen = Recorder::default();
    let broker = || server.create_broker("locking").topology(Topology::Declare);
    let ledger_app = create_app(&seen)
        .with_broker(broker(), |b| b.include(post_order).out(LedgerSlot, TransactionalPublish).build());
    let error = ledger_app.start().await.unwrap_err();
    assert!(error.to_string().contains("a transaction cannot go to"), "{error}");

    for (broker, group, expected_text) in [
        (broker().existing_exchange("orders", "gone", RoutingKey::Key), "shop", "no exchange \"gone\""),
        (broker().existing_queue("orders", "shop", "gone"), "shop", "no queue \"gone\""),
        (broker().existing_queue("orders", "shop", "x".repeat(256)), "shop", "255 bytes"),
        (broker(), "audit", "existing_queue"),
    ] {
        let definition = record_routing_key.group(group).dead_letter(DeadLetter::Halt);
        let error = create_app(&seen)
            .with_broker(broker, |b| b.include(definition).build())
            .start()
            .await
            .unwrap_err();
        assert!(!error.is_retryable() && error.to_string().contains(expected_text), "{error:?}");
    }
    let unmapped = || broker().rename(|_| "other".into());
    assert_permanent_error(unmapped(), "permissions").await;
    assert_permanent_error(unmapped().existing_queue("other", "shop", "erp.orders"), "existing_exchange")
        .await;
}

async fn invalid_credentials_fail_permanently(
    SecuredServer { judge, certificates, server_tls_address, mutual_tls_address }: &SecuredServer,
) {
    let (_listeners, seeds) = bind_unreachable_seeds().await;
    let create_broker_at = |hosts: &str| create_shop_broker(&format!("amqps://app:hunter2@{hosts}"));
    for (broker, expected_text) in [
        (
            create_shop_broker(&format!("amqps://app:hunter3@{seeds},{server_tls_address}"))
                .tls(certificates.create_server_auth_tls()),
            "password",
        ),
        (create_broker_at(server_tls_address), "no trusted CA"),
        (create_broker_at(mutual_tls_address).tls(certificates.create_wrong_ca_tls()), "no trusted CA"),
        (
            create_broker_at(&mutual_tls_address.replace("127.0.0.1", "localhost"))
                .tls(certificates.create_mutual_tls()),
            "host name",
        ),
        (
            create_broker_at(mutual_tls_address).tls(certificates.create_server_auth_tls()),
            "client certificate",
        ),
        (
            create_broker_at(mutual_tls_address)
                .tls(Tls::new().ca_file(certificates.get_path("missing.pem"))),
            "missing.pem",
        ),
        (create_shop_broker(&judge.url).tls(certificates.create_server_auth_tls()), "does not speak TLS"),
    ] {
        assert_permanent_error(broker, expected_text).await;
    }
}

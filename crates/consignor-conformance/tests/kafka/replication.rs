//! The replication of new topics, on a private cluster of three brokers.

use std::collections::HashMap;
use std::time::Duration;

use consignor::kafka::prelude::*;
use consignor_conformance::{Order, find_free_port, wait_until};
use futures_util::future::join_all;
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};
use rdkafka::client::DefaultClientContext;
use tokio::process::Child;

use crate::java::{create_java_command, run_java_tool};
use crate::judge::create_config;

struct Cluster {
    directory: std::path::PathBuf,
    ports: [u16; 3],
    controller_port: u16,
}

impl Cluster {
    /// Node 0 is also the controller.
    async fn start_node(&self, node_id: usize) -> Child {
        let directory = self.directory.display();
        let port = self.ports[node_id];
        let controller_port = self.controller_port;
        let (roles, controller_listener) = match node_id {
            0 => ("broker,controller", format!(",CONTROLLER://127.0.0.1:{controller_port}")),
            _ => ("broker", String::new()),
        };
        let properties = format!(
            "process.roles={roles}
            node.id={node_id}
            controller.quorum.voters=0@127.0.0.1:{controller_port}
            controller.listener.names=CONTROLLER
            listeners=PLAINTEXT://127.0.0.1:{port}{controller_listener}
            log.dirs={directory}/data-{node_id}"
        );
        let path = format!("{directory}/{node_id}.properties");
        std::fs::write(&path, properties).unwrap();
        run_java_tool("kafka.tools.StorageTool", &format!("format -t Y29uc2lnbm9yLWxvY2FsIQ -c {path}"), "")
            .await;
        let log_path = format!("{directory}/{node_id}.log");
        let log = std::fs::File::create(&log_path).unwrap();
        let mut process = create_java_command("kafka.Kafka").arg(path).stderr(log).spawn().unwrap();
        let read_log = || std::fs::read_to_string(&log_path).unwrap();
        while !read_log().contains("Kafka Server started") {
            assert!(process.try_wait().unwrap().is_none(), "{}", read_log());
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        process
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.directory);
    }
}

#[test]
#[ignore = "needs Kafka's jars"]
fn a_topic_created_while_a_broker_is_down_is_as_durable_as_any_other() {
    consignor_conformance::run_test(async {
        let directory = std::env::temp_dir().join(format!("consignor-kafka-{:x}", fastrand::u64(..)));
        std::fs::create_dir(&directory).unwrap();
        let cluster = Cluster {
            directory,
            ports: [(); 3].map(|()| find_free_port()),
            controller_port: find_free_port(),
        };
        let mut processes = join_all((0..3).map(|node_id| cluster.start_node(node_id))).await;
        let server = format!("127.0.0.1:{}", cluster.ports[0]);
        let create_admin =
            || -> AdminClient<DefaultClientContext> { create_config(&server).create().unwrap() };
        let fetch_metadata = |topic| create_admin().inner().fetch_metadata(topic, Duration::from_secs(3));
        let wait_for_brokers = async |count| {
            let has_count =
                async || fetch_metadata(None).is_ok_and(|metadata| metadata.brokers().len() == count);
            wait_until("the live brokers are listed", has_count).await;
        };
        let create_topic = async |name: &'static str| {
            KafkaBroker::new(&server).rename(move |_| name.into()).declare::<Order>().await.unwrap();
            let admin = create_admin();
            let resource = ResourceSpecifier::Topic(name);
            let described =
                admin.describe_configs([&resource], &AdminOptions::new()).await.unwrap().remove(0);
            let entries = described.unwrap().entries.into_iter().map(|entry| (entry.name, entry.value));
            let min_insync_replicas =
                HashMap::<_, _>::from_iter(entries).remove("min.insync.replicas").flatten();
            let replica_count =
                fetch_metadata(Some(name)).unwrap().topics()[0].partitions()[0].replicas().len();
            (replica_count, min_insync_replicas.unwrap())
        };

        wait_for_brokers(3).await;
        assert_eq!(create_topic("all-up").await, (3, "2".into()));
        processes[2].kill().await.unwrap();
        wait_for_brokers(2).await;
        assert_eq!(create_topic("one-down").await, (3, "2".into()));

        let command = format!(
            "--bootstrap-server {server} --alter --entity-type brokers --entity-default \
             --add-config min.insync.replicas=3"
        );
        run_java_tool("org.apache.kafka.tools.ConfigCommand", &command, "").await;
        assert_eq!(create_topic("strict").await, (3, "3".into()));
    });
}

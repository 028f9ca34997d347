//! Creates the SDK clients and the `TopologyManager` at first use.

use std::sync::Arc;

use consignor_transport::Error;
use tokio::sync::OnceCell;

use crate::config::settings::Config;
use crate::connection::clients::Clients;
use crate::topology::manager::TopologyManager;

pub(crate) struct AwsAccount {
    pub(crate) config: Config,
    topology_manager: OnceCell<Arc<TopologyManager>>,
}

impl AwsAccount {
    pub(crate) fn new(config: &Config) -> Self {
        Self { config: config.clone(), topology_manager: OnceCell::new() }
    }

    pub(crate) async fn get_topology_manager(&self) -> Result<&Arc<TopologyManager>, Error> {
        let Config { config_source, tls, retention, existing, .. } = &self.config;
        let connect = async || {
            let clients = Clients::new(config_source, tls.clone()).await?;
            Ok(Arc::new(TopologyManager::new(clients, *retention, existing.clone())))
        };
        self.topology_manager.get_or_try_init(connect).await
    }
}

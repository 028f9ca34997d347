//! The boilerplate of a broker's public handle.

/// Implements [`Broker`](crate::Broker), and the listed marker traits, for a struct with a field `core: BrokerCore`.
///
/// The second form is for a struct whose only other field is its configuration. `transport` creates the
/// [`Transport`](crate::Transport) from a reference to that. The macro then adds two private methods:
///
/// - `with_config(config) -> Self`, for constructors.
/// - `reconfigure(self, |config| ..) -> Self`, for setters. It replaces the transport, so that earlier clones keep
///   their own configuration and connections.
///
/// ```
/// # use consignor_transport::{BrokerCore, support::impl_broker};
/// #[derive(Clone)]
/// struct MyBroker {
///     core: BrokerCore,
/// }
///
/// impl_broker!(MyBroker: Transactions, AckInCommit);
/// ```
///
/// ```text
/// impl_broker!(NatsBroker: Transactions; config: Config, transport: NatsTransport::new);
/// ```
#[macro_export]
macro_rules! impl_broker {
    ($broker:ty $(: $($marker:ident),+)?) => {
        impl $crate::Broker for $broker {
            fn core(&self) -> &$crate::BrokerCore {
                &self.core
            }

            fn core_mut(&mut self) -> &mut $crate::BrokerCore {
                &mut self.core
            }
        }

        $($(impl $crate::$marker for $broker {})+)?
    };
    ($broker:ty $(: $($marker:ident),+)?; $field:ident: $config:ty, transport: $create_transport:expr $(,)?) => {
        $crate::impl_broker!($broker $(: $($marker),+)?);

        impl $broker {
            fn create_transport(config: &$config) -> ::std::sync::Arc<dyn $crate::Transport> {
                let create_transport: fn(&$config) -> _ = $create_transport;
                ::std::sync::Arc::new(create_transport(config))
            }

            fn with_config(config: $config) -> Self {
                Self { core: $crate::BrokerCore::new(Self::create_transport(&config)), $field: config }
            }

            fn reconfigure(mut self, update: impl FnOnce(&mut $config)) -> Self {
                update(&mut self.$field);
                self.core.set_transport(Self::create_transport(&self.$field));
                self
            }
        }
    };
}

pub use impl_broker;

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use async_trait::async_trait;

    use crate::broker::{Broker, BrokerCore};
    use crate::error::{Error, Fate};
    use crate::record::Batch;
    use crate::spec::{Capabilities, SubscriptionSpec, TopicSpec, Topology};
    use crate::traits::{Source, Transport};

    struct MockTransport(usize);

    #[async_trait]
    impl Transport for MockTransport {
        fn capabilities(&self) -> Capabilities {
            Capabilities::plain("mock", self.0)
        }

        async fn declare(&self, _: &TopicSpec, _: Topology) -> Result<Arc<str>, Error> {
            unreachable!()
        }

        async fn send(&self, _: Batch, _: Duration) -> Vec<Fate> {
            unreachable!()
        }

        async fn subscribe(&self, _: &SubscriptionSpec) -> Result<Arc<dyn Source>, Error> {
            unreachable!()
        }
    }

    #[derive(Clone)]
    struct MockBroker {
        core: BrokerCore,
        max_record_bytes: usize,
    }

    impl_broker!(MockBroker: Transactions; max_record_bytes: usize, transport: |bytes| MockTransport(*bytes));

    #[test]
    fn reconfigure_replaces_the_transport_and_keeps_the_common_settings() {
        let original = MockBroker::with_config(1).topology(Topology::Verify);
        let changed = original.clone().reconfigure(|max_record_bytes| *max_record_bytes = 2);
        let get_limit = |broker: &MockBroker| broker.core().transport().capabilities().max_record_bytes;
        assert_eq!([get_limit(&original), get_limit(&changed)], [1, 2]);
        assert_eq!(changed.core().topology(), Topology::Verify);
    }
}

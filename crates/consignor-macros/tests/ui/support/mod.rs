#![allow(dead_code)]

pub use consignor::memory::prelude::*;
use consignor_transport::BrokerCore;

#[derive(serde::Serialize, serde::Deserialize, Topic)]
#[topic("parcels")]
pub struct Parcel(pub u64);

#[derive(serde::Serialize, Topic)]
#[topic("labels")]
pub struct Label(pub u64);

#[derive(OutSlot)]
#[publishes(Label)]
pub struct Yard;

#[subscriber(Parcel, reply)]
pub async fn label(parcel: &Parcel) -> Label {
    Label(parcel.0)
}

#[subscriber(Parcel)]
pub async fn shift(_: &Parcel, Out(_yard): Out<impl TransactionalPublisher, Yard>) {}

pub fn depot() -> Consignor {
    Consignor::new(AppInfo::new("depot", "1"))
}

macro_rules! broker {
    ($name:ident) => {
        #[derive(Clone)]
        pub struct $name(BrokerCore);

        impl Broker for $name {
            fn core(&self) -> &BrokerCore {
                &self.0
            }

            fn core_mut(&mut self) -> &mut BrokerCore {
                &mut self.0
            }
        }
    };
}

broker!(PlainBroker);
broker!(AckAfterBroker);

impl Transactions for AckAfterBroker {}

mod support;
use support::*;

async fn plain(_: &Parcel) {}

fn app(broker: MemoryBroker) -> impl App {
    depot().with_broker(broker, |b| {
        b.include(plain);
        //~ is not a handler definition
        //~ put `#[subscriber(Topic)]` on the handler function
    })
}

fn main() {}

mod support;
use support::*;

#[subscriber(Parcel)]
async fn quiet(parcel: &Parcel) -> Label {
    Label(parcel.0)
}

fn app(broker: MemoryBroker) -> impl App {
    depot().with_broker(broker, |b| {
        b.include(quiet);
        //~ this handler returns `Label`, which does not match its definition
        //~ declare the reply: `#[subscriber(.., reply)]`, or `subscriber(..).reply()`
    })
}

fn main() {}

mod support;
use support::*;

#[subscriber(Parcel)]
async fn count(_: &Parcel, State(_total): State<u64>) {}

fn app(broker: MemoryBroker) -> impl App {
    depot().with_broker(broker, |b| {
        b.include(count);
        //~ this handler takes `State<u64>`, but the app's state is `()`
        //~ call `.with_state(..)` with a value of the handler's type, before `.with_broker(..)`
    })
}

fn main() {}

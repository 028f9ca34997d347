mod support;
use support::*;

fn app(broker: MemoryBroker) -> impl App {
    depot().with_broker(broker, |b| {
        b.include(shift).build();
        //~ AddAnOutCallForEachSlot
    })
}

fn main() {}

mod support;
use support::*;

fn app(broker: MemoryBroker) -> impl App {
    depot().with_broker(broker, |b| {
        b.include(label).group("printers");
        //~ a subscription's settings go on its handler, not after `include(..)`
        //~ write `b.include(handler.group("name"))`
    })
}

fn main() {}

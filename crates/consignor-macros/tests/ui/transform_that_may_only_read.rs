mod support;
use support::*;

fn app(broker: MemoryBroker) -> impl App {
    depot().with_broker(broker, |b| {
        b.include(shift).out(Yard, TransactionalPublish).transform(|record| record.set_destination("elsewhere"));
        //~ E0599
        //~ `set_destination`
        //~ Reads
    })
}

fn main() {}

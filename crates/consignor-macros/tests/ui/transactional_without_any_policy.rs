mod support;
use support::*;

fn app(broker: MemoryBroker) -> impl App {
    depot().with_broker(broker, |b| {
        b.include(label).transactional();
        //~ the policy `Publish` has no transactions
        //~ bind `TransactionalPublish` in `.out(..)` or `.out_reply(..)`
    })
}

fn main() {}

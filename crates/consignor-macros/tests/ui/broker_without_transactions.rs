mod support;
use support::*;

fn app(broker: PlainBroker) -> impl App {
    depot().with_broker(broker, |b| {
        b.include(label).out_reply(TransactionalPublish);
        //~ `PlainBroker` has no transactions
        //~ bind the `Publish` policy, or publish through an outbox in a database that has them
    })
}

fn main() {}

mod support;
use support::*;

fn app(broker: MemoryBroker) -> impl App {
    depot().with_broker(broker, |b| {
        b.include(label).out_reply(TransactionalPublish.on(&MemoryBroker::new())).exactly_once();
        //~ the ack cannot join a commit made through `On<TransactionalPublish, MemoryBroker>`
        //~ with `TransactionalPublish`, on the broker that the handler consumes from
    })
}

fn main() {}

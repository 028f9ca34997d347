mod support;
use support::*;

fn app(broker: AckAfterBroker) -> impl App {
    depot().with_broker(broker, |b| {
        b.include(label).out_reply(TransactionalPublish).exactly_once();
        //~ `AckAfterBroker` cannot put the ack inside the commit
        //~ use `.transactional()` instead of `.exactly_once()`, and make the consumers idempotent
    })
}

fn main() {}
